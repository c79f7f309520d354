"""Average pooling and resizing in Triton."""
