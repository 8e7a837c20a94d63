"""Measures products beside torch.matmul, for the command line and for benchmarks."""
