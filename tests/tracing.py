"""Helpers for looking at what capture makes of a program."""

from firesteel.capture.trace import capture


def traced(function, *args, symbolic=False, **options):
    return capture(function, args, {}, symbolic=lambda *_: symbolic, **options)


def node_kinds(function, *args, **options):
    """The class names of the graph's nodes, other than its inputs."""
    names = [type(node).__name__ for node in traced(function, *args, **options).lower().nodes]
    return [name for name in names if name != "Input"]
