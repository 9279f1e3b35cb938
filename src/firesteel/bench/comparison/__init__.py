"""Two files of benchmark results: reading them, judging what changed, and reporting it."""
