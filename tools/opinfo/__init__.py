"""Runs PyTorch's OpInfo samples through firesteel, with eager as the oracle: `python -m tools.opinfo --help`."""
