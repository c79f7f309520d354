"""HiFloat8 arrays."""
