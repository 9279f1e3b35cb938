"""A GPU's algorithms. `cuda/candidates.py` ranks what they offer for a kernel."""

from firesteel.cuda.algorithms.flash import Flash
from firesteel.cuda.algorithms.library import Library
from firesteel.cuda.algorithms.loops import InOrder, Running, Squares, Tiles
from firesteel.cuda.algorithms.products import Products
from firesteel.cuda.schedule import GpuSchedule

ALGORITHMS: tuple[type[GpuSchedule], ...] = (Tiles, Squares, Running, InOrder, Products, Flash, Library)
