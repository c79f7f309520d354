"""Pooling and resizing, forward and backward.

Averages and resizing are one banded matrix for each axis. Max pooling is none, and has `maxima`.
"""
