"""The order of a pass, and the place in it that a checkpoint keeps."""
