"""What the router and the worker share. Nothing here is public."""
