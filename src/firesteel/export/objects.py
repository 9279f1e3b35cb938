"""From a job to the ELF object that a library is linked from. This module loads LLVM, so it belongs in a worker."""

from dataclasses import replace

from firesteel.build.codegen import module_text, object_from_text
from firesteel.export.native import emit_interface
from firesteel.ir.image import Image, Job
from firesteel.ir.target import X86


def build_object(job: Job) -> Image:
    if job.kernel is not None:
        return Image(object_from_text(module_text(job)[0], job.target), 0)
    x86 = job.target.has(X86)
    oldest = replace(job.target, cpu="x86-64") if x86 else job.target  # any CPU must get as far as the error
    return Image(object_from_text(emit_interface(x86), oldest), 0)
