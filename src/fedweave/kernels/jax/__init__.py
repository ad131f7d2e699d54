"""JAX functions as kernels: tracing with symbolic sizes, masking, rewriting and exporting."""
