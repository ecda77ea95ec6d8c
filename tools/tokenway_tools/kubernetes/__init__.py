"""Writing a deployment as Kubernetes manifests."""
