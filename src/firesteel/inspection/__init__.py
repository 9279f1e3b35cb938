"""Looking inside a compiled program: what its kernels hold, and where a call's time goes."""
