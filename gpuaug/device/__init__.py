"""Streams and uploads: how gpuaug shares a device with the training step."""
