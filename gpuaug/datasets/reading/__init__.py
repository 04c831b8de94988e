"""Finds and reads the files that describe a dataset."""
