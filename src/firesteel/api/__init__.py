"""What users call: the two entry points, and the programs that they and `load` return."""
