"""Winograd's algorithm along each axis: a tile of m results of r taps takes m + r - 1 products.

At each point of the transforms the convolution is a plain matrix product over tiles and channels.
"""
