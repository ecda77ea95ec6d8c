"""Engine options, from sidecars and flags."""
