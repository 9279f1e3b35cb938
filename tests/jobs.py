"""Small jobs to build."""

from firesteel.cpu.algorithms import Loops
from firesteel.ir import scalar
from firesteel.ir.image import Job
from firesteel.ir.index import var
from firesteel.ir.kernel import Kernel, Store
from firesteel.ir.target import TARGETS


def scaling(factor, steps=0):
    """A job that differs with `factor`. Each of `steps` makes it slower to build."""
    i = var("i0", 64)
    value = scalar.load(0, "float32", i) * (factor + 0.5)
    for _ in range(steps):
        value = scalar.apply("lgamma", scalar.apply("tan", value))
    kernel = Kernel((i,), (Store(1, i, value),), ("float32", "float32"))
    return Job(TARGETS["avx2"], kernel, Loops(8, vector_axis=0))
