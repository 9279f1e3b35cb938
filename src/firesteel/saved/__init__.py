"""Saved programs: `fast.save` and `firesteel.load`. docs/formats.md describes the file."""
