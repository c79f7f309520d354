"""Pooling and resizing, forward and backward.

Average pooling and resizing are linear: a banded matrix for each axis. Max pooling is in `maxima`.
"""
