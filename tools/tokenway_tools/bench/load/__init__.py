"""Making requests and timing their answers."""
