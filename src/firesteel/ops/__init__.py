"""Each ATen operator as IR, one family a file."""
