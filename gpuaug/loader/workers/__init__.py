"""Runs the dataset's own code, in this process or in workers."""
