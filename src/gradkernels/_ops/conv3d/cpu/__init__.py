"""The CPU implementations of the three convolution operators."""
