"""The link between router and worker: its protocol, and the rules that both ends apply."""
