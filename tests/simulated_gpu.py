"""Two CUDA devices that are simulated on the CPU, for a process that has none.

Their tensors are plain ones with CUDA's dispatch keys, so autocast, composite operators and views act as on a GPU.
Their memory is the host's, and each CUDA kernel is replaced by the CPU's. `install` cannot be undone.
"""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
generators = [torch.Generator(), torch.Generator()]
observers = []  # called with each operator that runs on a device
_memory = []  # a storage that is made from an address does not own it
_library = torch.library.Library("aten", "IMPL")
_NO_KERNEL = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
_CROSSING = {"copy_", "_pack_padded_sequence", "_ctc_loss", "_has_compatible_shallow_copy_type"}
_INDEXING = {"index", "index_put_", "_index_put_impl_", "_unsafe_index"}
_SCALAR_TAKING = {"floor_divide", "fill_", "masked_fill_", "index_fill_", "bernoulli_"}


def _alias(x, device):
    storage = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    if device.type == "cpu":
        return torch.empty(0, dtype=x.dtype, device="cpu").set_(storage, x.storage_offset(), x.shape, x.stride())
    _memory.append(x)
    layout = {"dtype": x.dtype, "size": x.shape, "stride": x.stride(), "storage_offset": x.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def _device_of(operator, args, kwargs):
    name, tensors = operator._opname, [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if name in _INDEXING and args[0].is_cuda:
        tensors = [x for x in tensors if x.is_cuda or (x.is_floating_point() and x.dim())]
    elif torch.Tag.pointwise in operator.tags or name in _SCALAR_TAKING:
        written = args[0] if name.endswith("_") else kwargs.get("out")
        tensors = [x for x in tensors if x.is_cuda or x.dim() or x is written]
    devices = list(dict.fromkeys(x.device for x in tensors))
    if len(devices) > 1 and name not in _CROSSING:
        found = f"{devices[0]} and {devices[1]}"
        raise RuntimeError(f"Expected all tensors to be on the same device, but found at least two devices, {found}!")
    return torch.device("cuda", (kwargs.get("device") or next(x for x in devices if x.type == "cuda")).index or 0)


def _kernel(operator):
    def run(*args, **kwargs):
        device, originals = _device_of(operator, args, kwargs), {}
        for observer in observers:
            observer(operator)

        def on_host(x):
            if isinstance(x, torch.device):
                return torch.device("cpu")
            if not isinstance(x, torch.Tensor):
                return x
            alias = x if x.is_cpu else _alias(x, torch.device("cpu")) if x.numel() else _empty_like(x)
            originals[id(alias)] = x, alias
            return alias

        def on_device(x):
            if not isinstance(x, torch.Tensor):
                return x
            if id(x) not in originals:
                return _alias(x, device)
            if (original := originals[id(x)][0]).shape != x.shape:
                original.data = _alias(x, device)
            return original

        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            args, kwargs = tree_map(on_host, (args, kwargs))
            if any(x.name == "generator" and x.kwarg_only for x in operator._schema.arguments):
                kwargs["generator"] = generators[device.index]
            return tree_map(on_device, operator(*args, **kwargs))

    return run


def _empty_like(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")


def _dropout(x, p, train):
    kept = torch.empty_like(x).bernoulli_(1 - p)
    return x * kept / (1 - p), kept.bool()


def _index(device):
    return device if isinstance(device, int) else torch.device(device).index or 0


def install():
    torch._C._ensureCUDADeviceGuardSet()
    torch.cuda._lazy_init = lambda: None
    torch.cuda.is_available = torch.cuda.is_initialized = torch.cuda.is_bf16_supported = lambda: True
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_rng_state = lambda device="cuda": generators[_index(device)].get_state()
    torch.cuda.set_rng_state = lambda state, device="cuda": generators[_index(device)].set_state(state)
    torch.cuda.manual_seed = torch.cuda.manual_seed_all = lambda seed: [x.manual_seed(seed + 1) for x in generators]
    torch.cuda.default_generators = generators
    torch.backends.cudnn.set_flags(False)
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    kernels = {"native_dropout": _dropout}
    for name in torch._C._dispatch_get_all_op_names():
        family, _, overload = name.removeprefix("aten::").partition(".")
        replaced = name.startswith("aten::") and family not in _NO_KERNEL and family != "native_dropout"
        if replaced and (has(name, "CUDA") or family in ("copy_", "convolution")):
            kernels[name] = _kernel(getattr(getattr(aten, family), overload or "default"))
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in kernels.items():
            _library.impl(name, kernel, "CUDA")
