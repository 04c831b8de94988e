"""Transforms that move pixels, and with them masks, boxes and points."""
