"""How sparse a run is, and what its patches would weigh. See benchmarks/sparsity.md."""
