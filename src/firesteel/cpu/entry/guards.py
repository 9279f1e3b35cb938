"""The instructions that look inside tensors and dicts. The runtime supplies where their fields lie."""

from functools import partial, reduce
from itertools import pairwise

from firesteel.cpu.code import Reg, constant
from firesteel.cpu.entry.flow import Flow, Word
from firesteel.cpu.entry.instruction import Instruction
from firesteel.ir import bytecode
from firesteel.ir.bytecode import ITEMS_WORD, WATCH_BLOCK

_INLINE_RANK = 5  # beyond it, sizes and strides lie behind a pointer


def tensor(x: Instruction) -> Word:
    code = x.code
    impl = _dense_impl(x)
    rank = x.literal(6)
    x.fail_if("ne", code.word(code.field(impl, "impl_rank")), rank)
    inside = code.field(impl, "impl_sizes")
    inline = code.compare("sle", rank, _INLINE_RANK)
    sizes = code.select(inline, inside, code.address(code.word(inside)))
    strides = code.at(sizes, code.select(inline, constant(_INLINE_RANK), rank))
    empty = code.compare("eq", code.word(code.field(impl, "impl_numel")), 0)

    with code.loop(0, rank) as loop:
        size = code.word(sizes, loop.counter)
        code.jump_if(_differs(x, loop.counter, size), x.failed)
    with code.loop(0, rank, [constant(1)]) as loop:
        steps, stride = code.add(code.word(sizes, loop.counter), -1), code.word(strides, loop.counter)
        with code.when(_differs(x, code.add(loop.counter, rank), stride)):
            x.fail_if("ne", code.select(empty, 0, steps), 0)
        loop.carried = [code.add(loop.carried[0], code.times(steps, stride))]

    # A storage may have been resized under its tensor.
    storage, item = code.word(code.field(impl, "impl_storage")), x.literal(5)
    start = code.times(code.word(code.field(impl, "impl_offset")), item)
    end = code.select(empty, 0, code.add(start, code.times(loop.carried[0], item)))
    x.fail_if("sgt", end, code.word(code.field(storage, "storage_bytes")))
    base, result = code.word(code.field(storage, "storage_data")), x.slot(1)
    code.set_word(result, bytecode.IMPL, impl)
    code.set_word(result, bytecode.DATA, code.add(base, start))
    code.set_word(result, bytecode.LAST_BYTE, code.add(code.select(empty, 0, code.add(base, end)), -1))
    return x.end_of(6, 4)


def _dense_impl(x: Instruction) -> Reg:
    """The TensorImpl of the object, once it is known to be an ordinary CPU tensor of the right dtype."""
    code, candidate, accepted = x.code, x.get(2), x.code.new_label()
    kind = code.word(candidate, bytecode.TYPE_WORD)
    with code.region():
        code.jump_if(code.compare("eq", kind, x.literal(3)), accepted)
        code.jump_if(code.compare("eq", kind, code.setting("tensor_type")), accepted)
        x.fail_if("ne", kind, code.setting("parameter_type"))
    code.place(accepted)
    impl = code.word(code.field(candidate, "tensor_impl"))
    # Any other device, layout, wrapper, or a negative or conjugate bit, shows in the dispatch keys.
    keys = code.binary("or", code.word(code.field(impl, "impl_keys")), code.setting("optional_keys"))
    x.fail_if("ne", keys, code.setting("dense_keys"))
    x.fail_if("ne", code.convert("zext", code.load(code.field(impl, "impl_dtype"), "i16"), "i64"), x.literal(4))
    return impl


def _differs(x: Instruction, position: Reg, actual: Reg) -> Reg:
    pair = x.moved(7).moved(x.code.times(position, 2))
    pair.put(0, actual)
    return x.code.compare("ne", pair.get(1), actual)


def watch(x: Instruction) -> Word:
    code, done = x.code, x.code.new_label()
    bounds = [constant(0), x.literal(6), x.literal(7), x.literal(2)]
    for (start, end), changes in zip(pairwise(bounds), (_changes, _twin_changes, _changes), strict=True):
        with code.region(), code.loop(start, end) as blocks:
            first = code.times(blocks.counter, WATCH_BLOCK)
            changed = code.compare("ne", changes(code, code.at(x.literal(3), code.times(first, 2))), 0)
            with code.when(changed), code.loop(0, WATCH_BLOCK, maybe_empty=False) as each:
                _watch_one(x, code.add(first, each.counter), done)
    x.put(1, -1)
    code.place(done)
    return 8


def _changes(code: Flow, block: Reg) -> Reg:
    """Zero if each word of the block is as it was."""
    words = [(code.word(code.word(block, 2 * at)), code.word(block, 2 * at + 1)) for at in range(WATCH_BLOCK)]
    return reduce(partial(code.binary, "or"), [code.binary("xor", *pair) for pair in words])


def _twin_changes(code: Flow, block: Reg) -> Reg:
    changes = []
    for at in range(0, 2 * WATCH_BLOCK, 4):
        pairs = code.load(code.at(block, at), "i64", 4)
        now = code.load(code.address(code.word(block, at)), "i64", 2)
        changes.append(code.binary("xor", now, code.shuffle(pairs, pairs, [1, 3])))
    both = reduce(partial(code.binary, "or"), changes)
    return code.binary("or", code.lane(both, 0), code.lane(both, 1))


def _watch_one(x: Instruction, number: Reg, done: str) -> None:
    code = x.code
    pair = code.at(x.literal(3), code.times(number, 2))
    word = code.word(code.word(pair))
    with code.when(code.compare("ne", word, code.word(pair, 1))):
        x.put(1, number)
        lookup = code.word(x.literal(4), number)
        code.jump_if(code.compare("eq", lookup, 0), done)
        with code.loop(0, code.word(lookup, 1), maybe_empty=False) as loop:
            entry = code.at(lookup, code.add(code.times(loop.counter, 3), 2))
            value = code.c_call("PyDict_GetItem", code.word(lookup), code.word(entry))
            with code.when(code.compare("ne", value, code.word(entry, 1))):
                x.fail_if("eq", code.word(entry, 2), 0)
                code.jump(done)
        code.set_word(pair, 1, code.binary("or", word, x.literal(5)))


def apart(x: Instruction) -> Word:
    code = x.code
    with code.loop(0, x.literal(1), maybe_empty=False) as outer:
        one = x.moved(3).moved(code.times(outer.counter, 3))
        first, last = one.get(0), one.get(1)
        with code.loop(code.add(outer.counter, 1), x.literal(2)) as inner:
            other = x.moved(3).moved(code.times(inner.counter, 3))
            low, high = code.intrinsic("smax", first, other.get(0)), code.intrinsic("smin", last, other.get(1))
            with code.when(code.compare("sle", low, high)):
                x.fail_if("ne", one.literal(2), other.literal(2))
    return x.end_of(2, 3)


def find(x: Instruction) -> Word:
    code, candidates, done = x.code, x.literal(2), x.code.new_label()
    with code.region(), code.loop(0, code.word(candidates, bytecode.LENGTH_WORD)) as search:
        rejected = code.new_label()
        with code.region():
            candidate = code.word(code.word(candidates, ITEMS_WORD), search.counter)
            words = code.word(candidate, ITEMS_WORD)
            with x.each(3) as (at, impl):
                code.jump_if(code.compare("ne", impl.get(0), code.word(code.at(words, 2), at)), rejected)
            watches = code.at(words, code.add(x.literal(3), 2))
            # In order: each watch proves that the addresses of the following ones are still alive.
            with code.loop(0, code.word(words)) as loop:
                watch = code.at(watches, code.times(loop.counter, 2))
                code.jump_if(code.compare("ne", code.word(code.word(watch)), code.word(watch, 1)), rejected)
            checks = code.at(watches, code.times(code.word(words), 2))
            with code.loop(0, code.word(words, 1)) as loop:
                check = code.at(checks, code.times(loop.counter, 5))
                function, *operands, expected = (code.word(check, at) for at in range(5))
                returned = code.binary("and", code.call(code.address(function), "i64", *operands), 0xFFFFFFFF)
                code.jump_if(code.compare("ne", returned, expected), rejected)
            x.put(1, code.c_call("Py_NewRef", candidate))
            code.jump(done)
        code.place(rejected)
    code.place(done)
    return x.end_of(3)


def bump(x: Instruction) -> Word:
    code = x.code
    with x.each(1) as (_, impl):
        counter = code.word(code.field(impl.get(0), "impl_counter"))
        with code.when(code.compare("ne", counter, 0)):  # an inference tensor has none
            version = code.field(counter, "counter_version")
            code.store(version, code.binary("add", code.load(version, "i32"), 1))
        wire = code.field(code.word(code.field(impl.get(0), "impl_storage")), "storage_materializer")
        with code.when(code.compare("eq", code.word(wire), code.setting("armed_wire"))):
            code.set_word(wire, 0, 0)
    return x.end_of(1)
