"""Keeps files on disk, decoded pixels in memory or on the device, or compact forms of them."""
