"""Turns kernels into machine code, in worker processes and through a cache."""
