"""`make test-gpu`: where a card stands. `host` measures the host's share without a card."""
