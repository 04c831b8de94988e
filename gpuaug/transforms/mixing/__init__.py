"""Transforms that mix the samples of a finished batch."""
