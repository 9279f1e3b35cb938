"""A CPU's algorithms, one a file."""

from firesteel.cpu.algorithms.amx import Amx
from firesteel.cpu.algorithms.attention import Attention
from firesteel.cpu.algorithms.compact_winograd import CompactWinograd
from firesteel.cpu.algorithms.flattened import Flattened
from firesteel.cpu.algorithms.in_place import InPlace
from firesteel.cpu.algorithms.loops import Loops
from firesteel.cpu.algorithms.matmul import Matmul
from firesteel.cpu.algorithms.matvec import Matvec
from firesteel.cpu.algorithms.quantized import Quantized
from firesteel.cpu.algorithms.quantized_amx import QuantizedAmx
from firesteel.cpu.algorithms.scan import Scan
from firesteel.cpu.algorithms.sort import Sort
from firesteel.cpu.algorithms.stacked import Stacked
from firesteel.cpu.algorithms.transposing import Transposing
from firesteel.cpu.algorithms.window import SlidingWindow
from firesteel.cpu.algorithms.winograd import Winograd
from firesteel.cpu.schedule import CpuSchedule

# A kernel goes to the first that has a default for it.
ALGORITHMS: tuple[type[CpuSchedule], ...] = (
    QuantizedAmx,
    Quantized,
    Matvec,
    Amx,
    CompactWinograd,
    Winograd,
    InPlace,
    Matmul,
    Attention,
    Scan,
    Sort,
    Transposing,
    SlidingWindow,
    Flattened,
    Stacked,
    Loops,
)
