"""What an engine's process reports of its setting and its memory, whatever it measures."""

from typing import Any

import torch

from firesteel.bench.measure import tensors_in
from firesteel.bench.models import Workload, device_of

TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
INT8_TOLERANCE = 0.75  # of the RMS error, which is reported. An answer of zeros has 1.


def setting_of(workload: Workload, batch: int | None) -> dict[str, Any]:
    device, tensors = device_of(workload), list(tensors_in((workload.args, workload.kwargs), only_own=True))
    weights = workload.model.parameters() if isinstance(workload.model, torch.nn.Module) else ()
    dtypes = {str(x.dtype).removeprefix("torch.") for x in (*tensors, *weights)}
    dtype = max(dtypes & set(TOLERANCES), key=TOLERANCES.__getitem__, default="float32")
    batch = batch or next((len(x) for x in tensors if x.dim()), 1)
    facts = {"batch_size": batch, "dtype": dtype, "threads": torch.get_num_threads(), "dev": device.type}
    if device.type == "cuda":
        facts["cpu"] = torch.cuda.get_device_name(device)  # the column names the hardware
    return facts


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # the other engines' processes share the GPU
        torch.cuda.reset_peak_memory_stats(device)


def peak_bytes(device: torch.device) -> int:
    import resource  # which Windows lacks

    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
