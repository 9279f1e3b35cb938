"""The small machine behind every call: `cpu.entry` implements it, and `runtime` writes its programs.

A program is an array of 64-bit words: a header, then instructions, each an `Op` and its operands.
A call works in a frame of 64-bit slots, which no other call uses at that time. Slots hold numbers,
addresses and Python objects. An owned slot holds a reference, which is dropped when the call ends.

When an instruction fails, the call raises the Python exception that is set; if none is, it is a miss.

`run(instructions, slots, skipped)` is a second, smaller machine, which needs only the C library. It knows the
arithmetic and `Op.LAUNCH`, none of which holds an address, and returns after a `LAUNCH` or at a `RETURN`.
It gives `DONE`, `FAILED` or, if it has paused, the count of launches so far, which the next call takes as `skipped`.
"""

from enum import IntEnum

DONE, FAILED = 0, -1  # what `run` returns

SLACK = 4096  # bytes that a host leaves after the arena and the prepared weights, as kernels may read a little beyond
HUGE_PAGE = 2 << 20

# The function's `self` is a list that starts with these.
PROGRAM, ON_MISS, NEW_FRAME = range(3)

# The header of a program: the first idle frame, where timestamps go (or 0), and where the owned
# slots are listed (their count, then each).
IDLE_FRAME, CLOCK, OWNED, FIRST_INSTRUCTION = range(4)

# The first slots of a frame, which the host of `run` fills.
FRAME = 0  # the frame's own address
ARENA = 1
CODE = 2  # the address that kernels are offsets from
THREADS = 3
# `parallel_for(0, threads, 1, worker, context)` calls `worker(first, last, context)` for ranges that cover that one,
# on any threads and in any order. It returns once they all have.
PARALLEL_FOR = 4
STACK_KEY = 5  # a pthread key with `free` as its destructor, under which each thread keeps a stack for kernels
STAMPS = 6  # two timespecs for each step of the plan, or 0
TIME_SLICE = 7  # the nanoseconds after which `run` pauses; if negative, it never does
# The entry point's own. The last three are those of CPython's fast call.
NEXT_FRAME, ARENA_BYTES, ARGS, ARG_COUNT, KEYWORDS, FIRST_FREE_SLOT = range(8, 14)

# What `Op.TENSOR` learns, in consecutive slots. An empty tensor's last byte is at -1.
IMPL, DATA, LAST_BYTE, TENSOR_SLOTS = range(4)

# Words in a CPython object: its type, its length, and the items of a list or an array.
TYPE_WORD, LENGTH_WORD, ITEMS_WORD = 1, 2, 3
DICT_TAG_WORD = 3

WATCH_BLOCK = 8  # `Op.WATCH` reads this many words before it looks at any

THREADED, MOST_ARGUMENTS, RUN_COUNT, FIRST_RUN = range(1, 5)  # the operands of `Op.LAUNCH`
# A run under `Op.LAUNCH`, whose launches follow. They are done in order, as many times as its first slot says.
TURNS, LAUNCH_COUNT, FIRST_LAUNCH = range(3)
# A launch. For each argument two slots follow, whose sum it is. The turn takes the place of one, or lies after them.
# `CHUNKS` is the most pieces that a thread's share is claimed in. Only a serial launch may lack a `BARRIER`, and only
# if what follows it is serial too.
KERNEL, TASKS, PARALLEL, CHUNKS, BARRIER, STATUS, STEP, TURN_PLACE, ARGUMENT_COUNT = range(9)


class Op(IntEnum):
    """An operand is a slot's number, unless it is marked with `#`. `*` is a count, then that many."""

    ADD = 0  # result, a, b; saturating
    MULTIPLY = 1  # result, a, b; saturating
    DIVIDE = 2  # result, a, b; rounding down, by at least 1
    LEAST = 3  # result, a, b
    MOST = 4  # result, a, b
    LOAD = 5  # result, address, #bytes beyond it
    REQUIRE = 6  # a, b: fail unless they are equal
    JUMP = 7  # a, b, #words to move on by if they are equal, #words if they are not
    NATIVE = 8  # result, #C function, a, b, c, #mask of the result's bits
    APPLY = 9  # owned result, callable, keyword names or 0, #positional count, *arguments
    TUPLE = 10  # owned result, *items
    BOX = 11  # owned result, number
    HOLD = 12  # owned result, object
    DROP = 13  # owned slot
    RETURN = 14  # object
    # Check an object and fill the result's slots. Each size and then each stride is stored in one slot
    # and compared with another; naming one slot twice binds it.
    TENSOR = 15  # result, object, #accepted subclass, #dtype, #item size, #rank, (store, compare)...
    # Find the first (address, word) pair that no longer holds, or -1. A pair that stands for a dict's version tag has a
    # lookup: the dict, a count, and each entry as (key, value or 0, whether an equal value will do). If all those
    # are there, the pair takes the new tag. If one is not, and no other will do, the instruction fails.
    # In some blocks the pairs are twins: every second address follows the one before, so one load reads both words.
    WATCH = 16  # result, #blocks, #pairs, #lookups, #-1 if tags are useless else 0, #first block of twins, #their end
    # Fail if one of the leading ranges meets a later one of another group. Both ends are inside.
    APART = 17  # #leading count, *(first, last, #group)
    # Find the first array in a list that names these tensors and whose watches and checks all hold.
    # An array holds a count of watches, a count of checks, each tensor's impl, each watch as (address, value),
    # then each check as (C function, a, b, c, the low 32 bits of its result).
    FIND = 18  # owned result or 0, #list, *impls
    BUMP = 19  # *impls: count a write in their version counters, and trip the wires of their storages
    RUN = 20  # #words in all, whether to release the GIL, a `LAUNCH`: hand that to `run`, on PyTorch's threads
    ASK = 21  # as APPLY, but an `Exception` is a miss
    EXPECT = 22  # *(#C function, #argument, #mask of the result's bits, #result): fail unless each gives that
    # Unless the result is there already, make it a tuple of the tensors' storages. No other thread runs meanwhile.
    PIN = 23  # owned result, #`Tensor.untyped_storage`, *tensors
    LAUNCH = 24  # whether to use threads, #most arguments, *runs
