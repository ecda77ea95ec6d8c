"""Sampling on the card, split over the vocabulary. `sampling/interface.py` defines the result.

The vocabulary is cut into segments. Many programs *survey* a row, and leave a summary of each
segment. One program then *chooses* from the summaries, and reads a segment's logits again only if
top-k, top-p, min-p or the logprobs need them.
"""
