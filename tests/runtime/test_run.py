"""`run` without CPython's entry point or PyTorch."""

import pickle
import shutil
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from arm import BASE, CALL_X9, EXIT, RETURN, SYSTEM_CALL, TRAP, WRITE, moves
from arm import Program as ArmProgram
from plain_host import C_LIBRARY, program_of
from support import assert_same

from firesteel import build
from firesteel.backends import backend_of
from firesteel.build.codegen import build_image, image_from_text
from firesteel.capture.trace import capture
from firesteel.cpu.entry.flow import module_of
from firesteel.cpu.entry.run import emit_run
from firesteel.cpu.entry.worker import emit_worker
from firesteel.driver.host import resolve_target
from firesteel.ir import bytecode
from firesteel.ir.image import Job
from firesteel.ir.plan import External
from firesteel.ir.target import TARGETS
from firesteel.runtime.loader import load

FRESH_PROCESS = """
import pickle, sys
from plain_host import Host, load, together

entry, images, program, calls = pickle.load(sys.stdin.buffer)
host, kernels, answers = Host(entry), load(images), []
for arrays, rows, threads in calls:
    regions = []
    spread = lambda work, count: (regions.append(count), together(work, count))
    answers.append((*host.call(program, kernels.base, arrays, [rows], threads, spread), regions, arrays))
assert "torch" not in sys.modules
pickle.dump(answers, sys.stdout.buffer)
"""
BRANCH_X3 = 0xD61F0060
MOVE_X4_TO_X2 = 0xAA0403E2


def look_up(table, at):
    x = table[at]
    return (x - x.mean(0)).softmax(1).sum(0) * x


def arguments(rows):
    return torch.randn(10, 64), torch.randint(10, (rows,))


def planned(target):
    """The plan for any number of rows, and the symbol for that."""
    with torch.no_grad():
        traced = capture(look_up, arguments(3000), {}, symbolic=lambda _, __, size: size == 3000, strict=True)
    graph = traced.lower()
    return backend_of(target).plan(graph), list(graph.hints)


def arrays_for(plan, args):
    arrays = {at: args[x.position].numpy() for at, x in enumerate(plan.buffers) if isinstance(x, External)}
    return arrays | {plan.outputs[0].source: torch.zeros(len(args[1]), 64).numpy()}


@pytest.mark.parametrize("name", ["avx2", "neon"])
def test_run_imports_only_from_the_c_library(name):
    text = module_of(emit_worker(x86=name == "avx2"), emit_run())
    assert {symbol for _, symbol in image_from_text(text, "run", TARGETS[name]).imports} == C_LIBRARY


def test_a_process_without_torch_runs_a_plan_from_its_bytes():
    target = resolve_target(None, 4)
    plan, symbols = planned(target)
    assert len(plan.kernels) > 3 and not isinstance(plan.arena_bytes, int)
    jobs = [Job(resolve_target(None, 1)), *(Job(target, *kernel) for kernel in plan.kernels)]
    entry, *images = build.submit(jobs, [f"job {at}" for at in range(len(jobs))]).result()
    program = program_of(plan, load(images).offsets, symbols)
    assert max(memoryview(program.sizing + program.launching + program.frame).cast("q")) < 1 << 20  # so no address

    cases = [(arguments(rows), threads) for rows, threads in [(3000, 1), (3000, 4), (777, 3), (5001, 16), (2000, 4)]]
    cases[-1][0][1][1234] = 17
    calls = [(arrays_for(plan, args), len(args[1]), threads) for args, threads in cases]
    done = subprocess.run(
        [sys.executable, "-c", FRESH_PROCESS],
        input=pickle.dumps((entry, images, program, calls)),
        cwd=Path(__file__).parent.parent,
        stdout=subprocess.PIPE,
        timeout=300,
        check=True,
    )
    *answers, (outcomes, statuses, _, arrays) = pickle.loads(done.stdout)
    assert (outcomes, statuses) == ([bytecode.FAILED], [[1, 17]]) and not arrays[plan.outputs[0].source].any()
    for (args, threads), (outcomes, statuses, regions, arrays) in zip(cases[:-1], answers, strict=True):
        assert (outcomes, statuses, regions) == ([bytecode.DONE], [[0, 0]], [threads] * (threads > 1))
        assert_same(torch.from_numpy(arrays[plan.outputs[0].source]), look_up(*args))


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")
@pytest.mark.parametrize("threads", [1, 3])
def test_on_arm_the_one_thread_that_starts_does_every_share(threads, tmp_path):
    target, args, memory = TARGETS["neon"], arguments(301), ArmProgram()
    plan, symbols = planned(replace(target, threads=3))
    addresses = {at: memory.add(array.tobytes()) for at, array in arrays_for(plan, args).items()}
    arena, counters, room = (memory.add(bytes(size)) for size in (1 << 20, 1 << 12, 1 << 12))
    stack = memory.add(bytes(8 << 20))
    memory.add(bytes(1 << 16))  # code on a page that is written would be translated again and again
    answers = {"pthread_getspecific": stack, "calloc": counters, "free": 0}
    stubs = {name: memory.add_code([*moves(x0=answer), RETURN]) for name, answer in answers.items()}
    trap = memory.add_code([TRAP])
    entry, *images = [build_image(Job(target, *kernel)) for kernel in [(), *plan.kernels]]
    run, *kernels = [memory.add_image(image, lambda name: stubs.get(name, trap)) for image in [entry, *images]]
    program = program_of(plan, [kernel - kernels[0] for kernel in kernels], symbols)
    slots = {program.buffers[at]: address for at, address in addresses.items()} | {program.symbols[0]: 301}
    slots |= {bytecode.FRAME: room, bytecode.ARENA: arena, bytecode.CODE: kernels[0], bytecode.TIME_SLICE: -1}
    slots[bytecode.THREADS] = threads
    slots[bytecode.PARALLEL_FOR] = memory.add_code([*moves(x0=1, x1=2), MOVE_X4_TO_X2, BRANCH_X3])
    frame = bytearray(program.frame)
    for slot, value in slots.items():
        struct.pack_into("<q", frame, 8 * slot, value)
    memory.memory[room - BASE : room - BASE + len(frame)] = frame
    main = []
    for part in (program.sizing, program.launching):
        main += [*moves(x0=memory.add(part), x1=room, x2=0, x9=run - entry.entry), CALL_X9]
    want = look_up(*args)
    main += [*moves(x0=1, x1=addresses[plan.outputs[0].source], x2=want.nbytes, x8=WRITE), SYSTEM_CALL]
    finished = memory.run(memory.add_code([*main, *moves(x0=0, x8=EXIT), SYSTEM_CALL]), tmp_path / "program")
    assert finished.returncode == 0
    assert_same(torch.frombuffer(bytearray(finished.stdout), dtype=torch.float32).view_as(want), want)
