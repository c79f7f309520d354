"""Resampling on the CPU."""
