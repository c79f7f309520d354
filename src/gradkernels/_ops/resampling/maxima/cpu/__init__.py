"""Max pooling on the CPU."""
