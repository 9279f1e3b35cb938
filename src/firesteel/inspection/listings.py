"""A program as text: its steps, its IR after each stage, and a kernel's assembly."""

from typing import Any

from firesteel.backends import backend_of
from firesteel.capture.record import Record
from firesteel.driver.interpreter import compile_settings
from firesteel.inspection.program import Program, ProgramPart
from firesteel.ir.graph import Call, Graph, Value
from firesteel.ir.image import Job
from firesteel.ir.plan import Launch, Plan
from firesteel.ir.printing import graph_text, kernel_text
from firesteel.passes.lowering import Lowered
from firesteel.passes.planning import Run


def describe(program: Program, piece: ProgramPart) -> dict[str, Any]:
    facts = {"number": piece.number, "algorithm": program.algorithm(piece), "operators": piece.operators}
    facts["results"] = [type_text(value) for value in stored_by(piece)]
    if isinstance(piece.step, Launch):
        schedule = program.plan.kernels[piece.step.kernel][1].settings()
        return facts | {"kernel": piece.step.kernel, "tasks": piece.step.tasks, "schedule": schedule}
    call = piece.step.call
    fallbacks, family = program.traced.capture.fallbacks, call.operator.rpartition(".")[0]
    reasons = (x.reason for x in fallbacks if (x.operator, x.origin) == (family, call.origin))
    return facts | {"reason": next(reasons, "no kernel handles its dtype")}


def stored_by(piece: ProgramPart) -> list[Value]:
    source = piece.source
    if isinstance(source, Call):
        return [*source.results, *(new for _, new in source.written)]
    owners = (source.arguments[store.buffer][0] for store in source.kernel.stores)
    return list(dict.fromkeys(owner for owner in owners if owner is not None))


def type_text(value: Value) -> str:
    return f"{value.dtype}{list(value.shape)}"


def stage_text(program: Program, stage: str) -> str:
    made = program.stages[stage]
    with compile_settings():
        if isinstance(made, Graph):
            return graph_text(made)
        if isinstance(made, Record):
            lines = [
                f"{list(x.results)} = {x.operator}{x.args} {dict(x.kwargs) or ''}  # {x.origin}" for x in made.steps
            ]
        elif isinstance(made, Plan):
            lines = [f"buffer {at}: {buffer}" for at, buffer in enumerate(made.buffers)]
            lines += [f"arena: {made.arena_bytes} bytes", *map(str, made.steps)]
        elif isinstance(made, dict):
            lines = [f"{x}: {type_text(x)} in {at.owner} + {at.offset}, strides {at.strides}" for x, at in made.items()]
        else:
            lines = [f"# {number}: {_step_text(step)}\n" for number, step in enumerate(made)]
    return "\n".join(lines)


def _step_text(step: Lowered | Run | Call) -> str:
    if isinstance(step, Call):
        return f"PyTorch\n{list(step.results)} = {step.call.operator}{step.operands}"
    buffers = ", ".join(f"b{at} = {owner or 'status'} + {offset}" for at, (owner, offset) in enumerate(step.arguments))
    if isinstance(step, Lowered):
        return f"{step.origin}\n# {buffers}\n{kernel_text(step.kernel)}"
    kernel, schedule = step.scheduled[:2]
    return f"{step.origin}\n# {buffers}\n# {schedule.algorithm} {schedule.settings()}\n{kernel_text(kernel)}"


def assembly_of(program: Program, launch: Launch) -> str:
    """For a GPU, the Triton source. For a CPU, this loads LLVM in this process."""
    job = Job(program.traced.target, *program.plan.kernels[launch.kernel])
    with compile_settings():
        return backend_of(job.target).listing(job)
