"""Finds faster schedules by measuring them. Importing this package loads nothing."""
