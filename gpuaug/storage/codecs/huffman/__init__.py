"""A faster Huffman decoder for libjpeg-turbo to call in place of its own.

It reads several coefficients with each look-up, and only counts the bits of blocks outside the
crop. It serves sound files of one scan. At anything odd it fails, and leaves the verdict to a
second decode without it.
"""
