"""Lets NumPy and torch code work on an `Image` as on an array, and records what it does."""
