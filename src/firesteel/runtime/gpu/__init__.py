"""Runs a plan whose kernels are for a GPU: on the device, or in Triton's interpreter."""
