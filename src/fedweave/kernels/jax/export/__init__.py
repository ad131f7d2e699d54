"""Kernels as StableHLO, which runs without the Python that defined them."""
