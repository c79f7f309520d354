"""Normalisation: statistics over a set of axes, an affine map, and an activation."""
