"""A request's life in the router, from its arrival to its last event."""
