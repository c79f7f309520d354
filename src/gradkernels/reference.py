"""Every operator in float64."""
