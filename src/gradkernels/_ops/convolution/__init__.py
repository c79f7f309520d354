"""Convolution: its forward, input gradient and filter gradient."""
