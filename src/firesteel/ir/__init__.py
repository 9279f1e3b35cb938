"""The data that every stage shares: sizes, expressions, graphs, kernels and plans."""
