"""Average pooling and resizing on the CPU."""
