"""What the CPU kernels share: the kernel language, its compiler, vector routines and threads."""
