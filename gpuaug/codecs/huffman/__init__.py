"""A faster Huffman decoder for libjpeg-turbo to call in place of its own.

It reads several coefficients with each look-up, and only counts the bits of blocks outside the
crop. It serves files of one scan. It fails at a bad code, at data that ends early or at a misplaced
restart marker, and leaves the verdict to a second decode without it.
"""
