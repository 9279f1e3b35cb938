import ctypes
import math
import shutil
import struct
import subprocess
from dataclasses import replace

import pytest

from firesteel import BuildError
from firesteel.build.codegen import assembly_from_text, image_from_text
from firesteel.build.linker import link
from firesteel.cpu.code import Code, constants
from firesteel.driver.host import resolve_target, runnable_targets
from firesteel.ir.target import TARGETS
from firesteel.runtime.loader import load


def remainder_and_cosine():
    """Needs a constant, an imported slot, and a call to fmodf that LLVM adds by itself."""
    code = Code("f", ["float"], "float")
    remainder = code.binary("frem", code.parameters[0], 2.5)
    code.leave(code.binary("fadd", code.call(code.imported("cosf"), "float", remainder), 1.2345))
    return code.module()


@pytest.mark.parametrize("name", runnable_targets())
def test_constants_imports_and_library_calls_are_linked(name):
    image = image_from_text(remainder_and_cosine(), "f", resolve_target(name, 1))
    assert {symbol for _, symbol in image.imports} == {"cosf", "fmodf"}
    loaded = load([image, image])
    for address in loaded.addresses:
        function = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(address)
        assert function(5.5) == pytest.approx(math.cos(0.5) + 1.2345)


def test_a_jump_table_is_linked():
    cases = " ".join(f"i64 {n}, label %case{n}" for n in range(8))
    blocks = "".join(f"case{n}:\n%r{n} = mul i64 %x, {n * n + 3}\nret i64 %r{n}\n" for n in range(8))
    text = f"define i64 @f(i64 %n, i64 %x) nounwind {{\nswitch i64 %n, label %case0 [{cases}]\n{blocks}}}"
    loaded = load([image_from_text(text, "f", resolve_target(None, 1))])
    function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(loaded.addresses[0])
    assert [function(n, 2) for n in range(8)] == [2 * (n * n + 3) for n in range(8)]


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")
@pytest.mark.parametrize("start", [128, 4096 - 64])
def test_arm_code_runs_wherever_in_a_page_it_starts(tmp_path, start):
    code = Code("f", ["i64"], "i64")
    slot = code.allocate("i64", 2)
    padding = code.load(code.offset(code.zeros(8192), "i64", code.parameters[0]), "i64")
    code.store(slot, code.binary("add", constants([30, 40], "i64"), code.parameters[0]))
    total = code.binary("add", code.load(code.offset(slot, "i64", code.parameters[0]), "i64"), padding)
    code.leave(code.here("i64", 1, f"call i64 @direct({code.call(code.imported('indirect'), 'i64', total)})"))
    image = image_from_text("declare i64 @direct(i64)\n" + code.module(), "f", TARGETS["neon"])
    assert {symbol for _, symbol in image.imports} == {"direct", "indirect"}

    base, body = 0x400000, bytearray(image.code + bytes(-len(image.code) % 4))
    increment = start + len(body)
    for offset, _ in image.imports:
        struct.pack_into("<Q", body, offset, base + increment)
    call = 0x94000000 | (start + image.entry - increment - 12) // 4 & 0x3FFFFFF
    # add x0, x0, 1; ret; and then the program: mov x0, 1; bl f; mov x8, exit; svc 0
    body += struct.pack("<6I", 0x91000400, 0xD65F03C0, 0xD2800020, call, 0xD2800BA8, 0xD4000001)
    size = start + len(body)
    header = struct.pack(
        "<16sHHIQQQI6H", b"\x7fELF\2\1\1", 2, 183, 1, base + increment + 8, 64, 0, 0, 64, 56, 1, 0, 0, 0
    )
    header += struct.pack("<II6Q", 1, 5, 0, base, base, size, size, 4096)
    program = tmp_path / "program"
    program.write_bytes(header.ljust(start, b"\0") + body)
    program.chmod(0o700)
    assert subprocess.run(["qemu-aarch64", program], timeout=60).returncode == 40 + 1 + 2


def test_tuning_enables_no_instruction():
    code = Code("f", ["ptr"])
    x = code.load(code.parameters[0], "float", 16)
    code.store(code.parameters[0], code.binary("fmul", x, x))
    assert "zmm" in assembly_from_text(code.module(), TARGETS["avx512"])
    assert "zmm" not in assembly_from_text(code.module(), replace(TARGETS["avx2"], tune="znver5"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("define void @f() {\nnonsense\n}", "nonsense"),
        ("define i64 @f() {\n%a = add i64 %b, 1\n%b = add i64 1, 1\nret i64 %a\n}", "dominate"),
        ("define void @g() {\nret void\n}", "no function named 'f'"),
        ("@p = internal global ptr @f\ndefine ptr @f() {\nret ptr @p\n}", "cannot be part of an image"),
    ],
)
def test_a_bad_module_is_an_error_and_no_crash(text, message):
    with pytest.raises(BuildError, match=message):
        image_from_text(text, "f", TARGETS["avx2"])


def test_other_object_formats_are_refused():
    with pytest.raises(BuildError, match="not 64-bit ELF"):
        link(bytes(64), "f")
