"""From a GPU job to a cubin. This module loads Triton, so it belongs in a worker. It needs no GPU."""

import io
import re
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace

from firesteel.cuda.emit import emit_kernel
from firesteel.cuda.schedule import GpuSchedule
from firesteel.errors import BuildError
from firesteel.ir import dtypes
from firesteel.ir.cubin import ALIGNMENT, FUNCTION, Cubin
from firesteel.ir.image import Image, Job
from firesteel.ir.target import INTERPRETED

_POINTERS = {dtypes.BOOL: "*u8", dtypes.U8: "*u8", dtypes.BF16: "*bf16"}
# Eager rounds each product and each sum, and keeps subnormal numbers.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}


def build_image(job: Job) -> Image:
    assert job.kernel is not None and isinstance(job.schedule, GpuSchedule)
    cubin = emit_kernel(job.kernel, job.schedule, job.target)
    if not job.target.has(INTERPRETED):
        cubin = compiled(cubin, int(job.target.cpu.removeprefix("sm_")), job.schedule.stages)
    if cubin.shared_bytes > job.target.l1_bytes:
        raise BuildError(f"it needs {cubin.shared_bytes} bytes of shared memory, and a block has {job.target.l1_bytes}")
    return cubin.image()


def compiled(cubin: Cubin, capability: int, stages: int) -> Cubin:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function = cubin.definitions()[FUNCTION]
    types = [*map(_pointer_to, cubin.buffers), *["i64"] * len(cubin.symbols)]
    aligned = {(at,): [["tt.divisibility", ALIGNMENT]] for at in range(len(cubin.buffers))}
    source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), {}, aligned)
    # Triton's own cache would only hold a second copy, and hide what ptxas reports. Its key hashes all of Triton.
    triton.compiler.compiler.get_cache_key = lambda *_, **__: FUNCTION
    with tempfile.TemporaryDirectory() as triton.knobs.cache.dir, redirect_stdout(io.StringIO()) as log:
        triton.knobs.nvidia.dump_ptxas_log = True
        options = _OPTIONS | {"num_warps": cubin.warps, "num_stages": stages}
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        ptx, binary, facts = kernel.asm["ptx"], kernel.asm["cubin"], kernel.metadata
    if facts.global_scratch_size or facts.profile_scratch_size or facts.num_ctas != 1:
        raise BuildError("Triton wants scratch memory or a cluster for it, and the launcher has neither")
    parameters = ptx.partition(f".entry {FUNCTION}(")[2].partition(")")[0].count(".param")
    return replace(
        cubin,
        warps=facts.num_warps,
        hidden=parameters - len(types),
        shared_bytes=facts.shared,
        registers=_largest(r"Used (\d+) registers", log.getvalue()),
        spilled_bytes=_largest(r"(\d+) bytes spill stores", log.getvalue()),
        tensor_cores=re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx) is not None,
        binary=binary,
    )


def _pointer_to(dtype: dtypes.DType) -> str:
    return _POINTERS.get(dtype) or f"*{'fp' if dtype in dtypes.FLOATS else 'i'}{8 * dtypes.BYTES[dtype]}"


def _largest(pattern: str, log: str) -> int:
    matches = re.findall(pattern, log)
    if not matches:
        raise BuildError(f"ptxas did not report {pattern!r}: {log}")
    return max(map(int, matches))
