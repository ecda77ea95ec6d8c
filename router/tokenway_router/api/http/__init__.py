"""What every HTTP dialect shares: keys, reading a body, writing a reply, and probes."""
