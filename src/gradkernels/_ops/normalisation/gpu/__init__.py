"""GroupNorm, alone or with Swish, in Triton."""
