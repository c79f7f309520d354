"""What the Triton kernels share, on GPUs and NPUs. Planning needs Triton; running needs torch."""
