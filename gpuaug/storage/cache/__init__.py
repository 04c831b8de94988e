"""Keeps bytes on disk, and decoded pixels in memory or on the device."""
