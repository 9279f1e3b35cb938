"""Importing this module registers every rule."""

# ruff: noqa: F401
