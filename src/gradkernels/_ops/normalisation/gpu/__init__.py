"""The normalisations in Triton."""
