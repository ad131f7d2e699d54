"""PyTorch code as a JAX function: `export` gives a graph, and `interpreter` runs it by `rules`."""
