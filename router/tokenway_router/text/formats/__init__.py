"""How each family of models writes reasoning and tool calls: one file for each family."""
