"""The filter gradient in Triton."""
