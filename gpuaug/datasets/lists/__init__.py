"""Lists of images in text files and tables."""
