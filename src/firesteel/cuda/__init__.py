"""From a kernel and its schedule to the source of a Triton function."""
