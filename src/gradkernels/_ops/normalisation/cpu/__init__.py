"""Normalisation on the CPU."""
