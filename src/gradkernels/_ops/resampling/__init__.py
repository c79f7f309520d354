"""Pooling and resizing, forward and backward: one banded matrix for each axis."""
