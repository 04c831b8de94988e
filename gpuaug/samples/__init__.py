"""Leaves, the nests that hold them, and their way from a sample to a batch."""
