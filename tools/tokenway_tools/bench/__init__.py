"""`tokenway bench`: measuring a server or an engine."""
