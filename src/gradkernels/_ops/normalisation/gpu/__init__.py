"""Normalisation in Triton."""
