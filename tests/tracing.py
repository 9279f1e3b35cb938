"""Helpers for looking at what capture makes of a program."""

from firesteel.capture.trace import capture
from firesteel.runtime.matching import Match


def traced(function, *args, symbolic=False, **options):
    return capture(function, args, {}, symbolic=lambda *_: symbolic, **options)


def seen_by(function, *args, **options):
    """The plain values that the function returns while it is traced."""
    return Match(()).built(traced(function, *args, **options).signature.result, ())


def node_kinds(function, *args, **options):
    """The class names of the graph's nodes, other than its inputs."""
    names = [type(node).__name__ for node in traced(function, *args, **options).lower().nodes]
    return [name for name in names if name != "Input"]
