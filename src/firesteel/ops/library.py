"""Importing this module registers every rule."""

# ruff: noqa: F401
from firesteel.ops import (
    activations,
    arithmetic,
    comparison,
    creation,
    losses,
    reductions,
    scans,
    softmax,
    sorting,
    statistics,
    transcendental,
    views,
)
