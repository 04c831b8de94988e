"""Transforms that change values. They act on images alone."""
