"""The convolution on the CPU. docs/architecture.md has a picture of brick, patch and tile.

Here, and in the folder of each algorithm, `designs` estimates what a way to cut up a problem costs,
`plans` lays out the memory and tables for the chosen one, and `kernels` is the traced code.
"""
