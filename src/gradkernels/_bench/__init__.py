"""The benchmark, and what other commands share with it: layers, progress and usage errors."""
