"""Writing out a conversation as a prompt."""
