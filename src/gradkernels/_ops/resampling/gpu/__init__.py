"""Average pooling and bicubic resizing in Triton."""
