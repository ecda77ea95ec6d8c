"""Getting a step to the card: its inputs, attention's work list, and the graphs that replay it."""
