"""What the Triton kernels share. Importing a module here needs Triton; running one needs torch."""
