"""The operators: a folder for each, with its API, problem, reference and kernels."""
