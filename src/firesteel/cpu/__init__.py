"""Kernels and schedules as LLVM IR for AVX-512, AVX2 and NEON."""
