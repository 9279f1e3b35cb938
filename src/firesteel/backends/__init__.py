"""All that differs between a CPU and a GPU, from a graph to a variant. Importing a backend loads none of its parts."""

from firesteel.backends.cpu import CpuBackend
from firesteel.backends.gpu import GpuBackend
from firesteel.backends.protocol import Backend
from firesteel.ir.schedule import Schedule
from firesteel.ir.target import Target


def backend_of(target: Target) -> Backend:
    return GpuBackend(target) if target.is_gpu else CpuBackend(target)


def schedule_named(algorithm: str) -> type[Schedule]:
    for backend in (CpuBackend, GpuBackend):
        for kind in backend.algorithms():
            if kind.algorithm == algorithm:
                return kind
    raise KeyError(algorithm)
