"""Loading and freeing a model: picking the build that the CPU runs, and mapping the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from firesteel.cpu.code import Reg, constant
from firesteel.export import abi, features
from firesteel.export.abi import Status
from firesteel.export.description import Build
from firesteel.export.native import errors, pool
from firesteel.export.native.function import READABLE, WRITABLE, Function, Record

# The words of a model. Zeros are a `pthread_mutex_t` that is unlocked.
OWNER, BUILD, WEIGHTS, FRAMES, MUTEX = range(5)
POOL = MUTEX + 11
_WORDS = POOL + pool.WORDS

_OPEN_FLAGS = 0o2004000  # to read, closed on exec, and without waiting for a pipe
_SEEK_END, _AT_HWCAP = 2, 16

# As machine code, since LLVM has these two instructions only through an assembler.
# cpuid(leaf, subleaf, words): push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid; store four words; pop rbx; ret
_CPUID = bytes.fromhex("53 4989d0 89f8 89f1 0fa2 498900 49895808 49894810 49895018 5b c3")
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret


def emit(x86: bool) -> list[Function]:
    return [_pick_build(x86), _map_weights(), _load(), _target(), _free()]


def build_of(code: Function, model: Reg) -> Record:
    return Record(code, code.word(model, BUILD), Build)


def require_model(code: Function, model: Reg) -> None:
    code.require_pointer(model, "The model")
    owner = code.word(model, OWNER)
    code.require(owner, "eq", code.description(), Status.BAD_ARGUMENT, "The model was not loaded by this library.")


def _x86_features(code: Function) -> Reg:
    count, registers = len(features.CPUID_WORDS), code.allocate("i64", 4)
    words = code.allocate("i64", count + 1)

    def cpuid(leaf: int, subleaf: int, register: int) -> Reg:
        code.call(code.data(_CPUID), "void", constant(leaf), constant(subleaf), registers)
        return code.word(registers, register)

    for at in range(count + 1):
        code.set_word(words, at, 0)
    for at, (leaf, subleaf, register) in enumerate(features.CPUID_WORDS):
        with code.provided(cpuid(leaf & 1 << 31, 0, 0), "uge", leaf):  # beyond the last leaf, the answer is another's
            code.set_word(words, at, cpuid(leaf, subleaf, register))
    with code.provided(code.binary("and", code.word(words), 1 << features.OSXSAVE), "ne", 0):
        code.set_word(words, count, code.call(code.data(_XGETBV), "i64"))
    return words


def _pick_build(x86: bool) -> Function:
    """The first that the CPU runs, or 0."""
    code = Function("pick_build", 0)
    words = _x86_features(code) if x86 else code.local(code.c_call("getauxval", _AT_HWCAP)).place
    with code.library().each("builds", Build) as (_, build), code.block() as lacking:
        with code.loop(0, build.length("features")) as loop:
            needed = build.item("features", loop.counter)
            code.jump_if(
                code.compare("ne", code.binary("and", code.word(words, loop.counter), needed), needed), lacking
            )
        code.give(build.address)
    code.give()
    return code


def _system_error(code: Function) -> Reg:
    return code.c_call(
        "strerror", code.convert("zext", code.load(code.address(code.c_call("__errno_location")), "i32"), "i64")
    )


def _weights_bytes(code: Function) -> Reg:
    return code.library().item("weights_header", abi.LENGTH)


def _map_weights() -> Function:
    """`map_weights(file, path, place)`. The mapping is private, so each model's writes to its state are its own."""
    code = Function("map_weights", 3)
    (file, path, place), library, bad = code.parameters, code.library(), Status.BAD_WEIGHTS
    header = code.allocate("i64", abi.HEADER_WORDS)
    with code.provided(got := code.c_call("pread", file, header, 8 * abi.HEADER_WORDS, 0), "slt", 0):
        code.fail(bad, "Cannot read the weights %s: %s.", path, _system_error(code))
    size, needed = code.c_call("lseek", file, 0, _SEEK_END), _weights_bytes(code)

    def require_word(at: int, message: str, *details: Reg) -> None:
        code.require(code.word(header, at), "eq", library.item("weights_header", at), bad, message, path, *details)

    cut = "The weights %s are truncated or damaged: the file has %lld bytes, and should have %lld."
    code.require(got, "eq", 8 * abi.HEADER_WORDS, bad, cut, path, size, needed)
    require_word(abi.MARK, "%s is not a file of firesteel weights.")
    newer = f"The weights %s have format %lld, and this library reads format {abi.WEIGHTS_VERSION}."
    require_word(abi.FORMAT, newer, code.word(header, abi.FORMAT))
    for at in (abi.LENGTH, *range(abi.DIGEST, abi.HEADER_WORDS)):
        require_word(at, "The weights %s do not match this library: they come from another export.")
    code.require(size, "eq", needed, bad, cut, path, size, needed)
    with code.provided(mapped := code.map_memory(size, READABLE, file), "eq", -1):
        code.fail(Status.OUT_OF_MEMORY, "Cannot map the weights %s: %s.", path, _system_error(code))
    state = library.word("state_bytes")
    with code.provided(state, "ne", 0), code.provided(code.c_int("mprotect", mapped, state, WRITABLE), "ne", 0):
        code.c_call("munmap", mapped, size)
        code.fail(Status.OUT_OF_MEMORY, "There is no memory for the model's state.")
    code.set_word(place, 0, mapped)
    code.give()
    return code


def _load() -> Function:
    code = Function("load", 3)
    path, threads, place = code.parameters
    code.require_pointer(place, "The place for the model")
    code.set_word(place, 0, 0)
    code.require_pointer(path, "The path of the weights")
    wrong = f"The count of threads is %lld, and must be from 0 to {pool.MOST_THREADS}."
    code.require(threads, "ule", pool.MOST_THREADS, Status.BAD_ARGUMENT, wrong, threads)
    build, targets = code.own_call("pick_build"), code.library().pointer("targets")
    code.require(build, "ne", 0, Status.UNSUPPORTED_CPU, "This CPU runs none of the library's targets: %s.", targets)
    code.require(errors.has_keys(code), "ne", 0, Status.OUT_OF_MEMORY, "The process has no pthread keys left.")
    with code.provided(file := code.c_variadic("open", 2, path, _OPEN_FLAGS), "slt", 0):
        code.fail(Status.BAD_WEIGHTS, "Cannot open the weights %s: %s.", path, _system_error(code))
    weights = code.local(0)
    status = code.own_call("map_weights", file, path, weights.place)
    code.c_call("close", file)
    code.pass_on(status)
    with code.provided(model := code.c_call("calloc", _WORDS, 8), "eq", 0):
        code.c_call("munmap", weights.get(), _weights_bytes(code))
        code.fail(Status.OUT_OF_MEMORY, "There is no memory for the model.")
    for at, word in {
        OWNER: code.description(),
        BUILD: build,
        WEIGHTS: weights.get(),
        POOL + pool.THREADS: threads,
    }.items():
        code.set_word(model, at, word)
    with code.provided(threads, "eq", 0):
        code.set_word(model, POOL + pool.THREADS, code.own_call("cores"))
    code.set_word(place, 0, model)
    code.give()
    return code


@contextmanager
def _when_ours(code: Function, model: Reg) -> Iterator[None]:
    with code.provided(model, "ne", 0), code.provided(code.word(model, OWNER), "eq", code.description()):
        yield


def _target() -> Function:
    code = Function("target", 1)
    (model,) = code.parameters
    with _when_ours(code, model):
        code.give(build_of(code, model).pointer("target"))
    code.give()
    return code


def _free() -> Function:
    code = Function("free", 1)
    (model,) = code.parameters
    with _when_ours(code, model):
        code.own_call("stop_threads", code.at(model, POOL))
        code.own_call("free_frames", code.word(model, FRAMES))
        code.c_call("munmap", code.word(model, WEIGHTS), _weights_bytes(code))
        code.c_call("free", model)
    code.give()
    return code
