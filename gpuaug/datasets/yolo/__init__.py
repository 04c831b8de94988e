"""YOLO's labels and configuration."""
