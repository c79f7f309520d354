"""GroupNorm fused with Swish."""
