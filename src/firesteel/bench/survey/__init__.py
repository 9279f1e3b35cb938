"""Measures every job beside its peers, several times, and sums the runs up."""
