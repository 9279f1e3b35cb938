"""What every stage needs of PyTorch itself."""
