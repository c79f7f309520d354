"""Max pooling in Triton."""
