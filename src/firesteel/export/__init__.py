"""Writes a program as a shared library, a C header, a file of weights and a loader for NumPy. It needs no PyTorch."""
