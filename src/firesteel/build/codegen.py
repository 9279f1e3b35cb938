"""From a job to machine code. This module loads LLVM, so it belongs in a worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import llvmlite.binding as llvm

from firesteel.build.linker import link
from firesteel.errors import BuildError
from firesteel.ir.image import Image, Job
from firesteel.ir.target import AMX_MODEL, Target

# The emitters order instructions and form addresses themselves. These passes took a quarter of the time, for no gain.
_OPTIONS = ("-enable-misched=0", "-disable-post-ra", "-disable-lsr")


def build_image(job: Job) -> Image:
    return image_from_text(*module_text(job), job.target)


def assembly(job: Job) -> str:
    return assembly_from_text(module_text(job)[0], job.target)


def module_text(job: Job) -> tuple[str, str]:
    """The job's LLVM IR, and the name of its function."""
    if job.kernel is None:
        from firesteel.cpu.entry import emit_entry

        return emit_entry(job.target.triple), "entry"
    from firesteel.cpu.emit import emit_kernel

    assert job.schedule is not None
    return emit_kernel(job.kernel, job.schedule, job.target), "kernel"


def image_from_text(text: str, function_name: str, target: Target) -> Image:
    return link(object_from_text(text, target), function_name)


def object_from_text(text: str, target: Target) -> bytes:
    with _parsed(text, target) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly_from_text(text: str, target: Target) -> str:
    with _parsed(text, target) as (machine, module):
        return str(machine.emit_assembly(module))


@contextmanager
def _parsed(text: str, target: Target) -> Iterator[tuple[llvm.TargetMachine, llvm.ModuleRef]]:
    machine, header = _machine(target.triple, target.cpu, target.without(AMX_MODEL).features)
    if target.tune:  # llvmlite's target machine has no such setting, so it goes on the functions
        text = text.replace("attributes #0 = {", f'attributes #0 = {{ "tune-cpu"="{target.tune}"')
    # A context keeps every type and constant that it has seen, so each module has its own.
    with llvm.create_context() as context:
        try:
            module = llvm.parse_assembly(header + text, context)
        except RuntimeError as error:
            raise BuildError(str(error).strip()) from None
        with module:
            try:
                module.verify()  # the code generator aborts or miscompiles on what fails here
            except RuntimeError as error:
                raise BuildError(f"LLVM IR is not valid: {str(error).strip()}") from None
            yield machine, module


@lru_cache(maxsize=8)
def _machine(triple: str, cpu: str, features: str) -> tuple[llvm.TargetMachine, str]:
    """A target machine, and the module header for it. The header has no newline, to keep line numbers."""
    if llvm.get_process_triple().partition("-")[0] == triple.partition("-")[0]:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    for option in _OPTIONS:
        llvm.set_option("firesteel", option)
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, 1, "pic", "small")
    return machine, f'target triple = "{triple}" target datalayout = "{machine.target_data}" '
