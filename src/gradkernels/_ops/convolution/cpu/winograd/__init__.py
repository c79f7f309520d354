"""Winograd's algorithm along each axis: a tile of m results of r taps takes m + r - 1 products.

The transforms evaluate polynomials at m + r - 1 *points*. At each point the convolution is a plain
matrix product over tiles and channels. docs/winograd.md goes from the formula to the loops.
"""
