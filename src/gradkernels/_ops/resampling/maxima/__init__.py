"""Max pooling: the greatest cell of each window, and where it lies."""
