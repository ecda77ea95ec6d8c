"""The router: it takes clients' calls, handles all text, and keeps each request on a worker."""
