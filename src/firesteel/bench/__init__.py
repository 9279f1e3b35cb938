"""Models by name, and measurements of them."""
