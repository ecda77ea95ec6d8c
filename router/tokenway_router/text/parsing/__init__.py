"""Reading an answer as it arrives, into reasoning, text and tool calls."""
