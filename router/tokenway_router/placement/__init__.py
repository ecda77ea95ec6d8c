"""Choosing a worker for a request, and the queue in which requests wait for one."""
