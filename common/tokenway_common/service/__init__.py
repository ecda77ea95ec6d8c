"""What makes a process a service: its gRPC server, TLS, logs, traces and machine."""
