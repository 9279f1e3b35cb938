"""Loading built code and calling it."""
