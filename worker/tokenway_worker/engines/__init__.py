"""What a worker needs from an engine, and the choice of one."""
