"""A plan's launches as an `Op.LAUNCH`. It holds no address, and writing it needs no PyTorch."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from firesteel.ir import bytecode
from firesteel.ir.bytecode import Op
from firesteel.ir.calls import Failure
from firesteel.ir.index import Index, linear
from firesteel.ir.loop import TURN
from firesteel.ir.plan import Launch, Plan, Scratch, Status
from firesteel.runtime.table import Table

# Each chunk of a share costs a claim and a call of the kernel, and a loop's launches tend to last only microseconds.
_CHUNKS, _CHUNKS_IN_A_LOOP = 4, 2


class Launches:
    """`words` is the instruction for the launches at `positions` of the plan's steps. It has yet to be emitted,
    after the arithmetic that making it adds to `table`.

    `kernels` has each kernel's offset, and `addresses` the slot of each buffer that is neither scratch nor a status.
    `checks` has the status of each check: a slot that is not zero if it has failed, followed by the detail.
    """

    def __init__(
        self, table: Table, plan: Plan, positions: Sequence[int], kernels: Sequence[int], addresses: Mapping[int, int]
    ) -> None:
        self._table, self._plan, self._kernels, self._addresses = table, plan, kernels, addresses
        self.checks: list[tuple[int, Failure]] = []
        launches = [(at, step) for at in positions if isinstance(step := plan.steps[at], Launch)]
        runs = [list(run) for _, run in groupby(launches, lambda pair: pair[1].loop)]
        threaded = table.size(either([launch.parallel for _, launch in launches]))
        widest = 1 + max(len(launch.buffers) + len(launch.sizes) for _, launch in launches)
        self.words = [Op.LAUNCH, threaded, widest, len(runs)]
        for run, following in zip(runs, [*runs[1:], []], strict=True):
            loop = run[0][1].loop
            self.words += [table.size(loop.turns if loop else 1), len(run)]
            # What may come next after each launch.
            successors = [[pair] for pair in run[1:]] + [following[:1] + (run[:1] if loop else [])]
            for (at, launch), later in zip(run, successors, strict=True):
                # After the last one too, or idle threads would spin on before they saw that its tasks were taken.
                barrier = launch.parallel != 0 or not later or any(other.parallel != 0 for _, other in later)
                self.words += self._record(at, launch, barrier)

    def _record(self, at: int, launch: Launch, barrier: bool) -> list[int]:
        table, status = self._table, self._table.zero
        if launch.failure is not None:
            table.emit(Op.ADD, status := table.slot(2), table.zero, table.zero)
            self.checks.append((status, launch.failure))
        pairs = [self._place(number, offset, status) for number, offset in launch.buffers]
        pairs += [(table.size(0 if size is TURN else size), table.zero) for size in launch.sizes]
        turn = len(launch.buffers) + (*launch.sizes, TURN).index(TURN)
        chunks = _CHUNKS_IN_A_LOOP if launch.loop else _CHUNKS
        words = [self._kernels[launch.kernel], table.size(launch.tasks), table.size(launch.parallel), chunks, barrier]
        return [*words, status, at, turn, len(pairs), *(slot for pair in pairs for slot in pair)]

    def _place(self, number: int, offset: Index, status: int) -> tuple[int, int]:
        table, buffer = self._table, self._plan.buffers[number]
        if isinstance(buffer, Scratch):
            return bytecode.ARENA, table.size(buffer.offset + offset)
        if isinstance(buffer, Status):
            assert status != table.zero, "only a check writes a status"
            return bytecode.FRAME, table.size(8 * status + offset)
        return self._addresses[number], table.size(offset)


def either(flags: Sequence[Index]) -> Index:
    """Zero where all of them are. None is negative."""
    return 1 if any(isinstance(flag, int) and flag for flag in flags) else linear((flag, 1) for flag in set(flags))
