"""Iteration: fetching samples, rendering them on threads, and handing batches over."""

from gpuaug.loader.loader import DataLoader

__all__ = ["DataLoader"]
