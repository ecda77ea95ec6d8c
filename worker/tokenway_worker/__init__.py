"""The worker: it owns a device, runs an engine on it, and streams token ids to routers."""
