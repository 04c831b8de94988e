"""Tells what a loader runs, where its time goes, and what it waits for."""
