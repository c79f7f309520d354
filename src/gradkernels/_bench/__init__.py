"""What the `gradkernels` command does: the benchmark, the machine's description and the warm-up."""
