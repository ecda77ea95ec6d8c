"""The APIs. Each is a thin translation to the same requests and events."""
