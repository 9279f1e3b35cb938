"""Compiling for real GPUs, which takes none."""

import pytest
import torch
import torch.nn.functional as F
from gpu_programs import PROGRAMS, program_named

from firesteel.bench.networks import densenet, resnet
from firesteel.ir.target import TF32_CONV, TF32_MATMUL, gpu_target
from tools.gpu_build import build_for, faults

pytest.importorskip("triton")

VECTORS = ("matrix_vector",)  # which gain nothing from tensor cores


@pytest.mark.parametrize("name", PROGRAMS)
def test_bfloat16_programs_compile(name):
    function, args = program_named(name, torch.bfloat16)
    built = build_for(gpu_target(80), function, *args)
    assert built.cubins and all(cubin.binary.startswith(b"\x7fELF") for cubin in built.cubins)
    assert name in VECTORS or not faults(built)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("network", [lambda: resnet((2, 1)), lambda: densenet((2, 1))], ids=["resnet", "densenet"])
def test_the_first_stages_of_a_network_compile_at_batch_128(network, capability):
    x = torch.empty(128, 3, 224, 224, dtype=torch.float16)
    built = build_for(gpu_target(capability), network().half(), x)
    assert not faults(built)
    assert sum(cubin.tensor_cores for cubin in built.cubins) >= 6


@pytest.mark.parametrize("features", [[], [TF32_MATMUL], [TF32_CONV]], ids=str)
def test_float32_takes_tensor_cores_only_where_pytorch_allows_tf32(features):
    def both(x, w):
        return F.linear(x.permute(0, 2, 3, 1), w), F.conv2d(x[1:], w[..., None, None])

    x = torch.empty(4, 64, 8, 8).contiguous(memory_format=torch.channels_last)
    built = build_for(gpu_target(80, features), both, x, torch.empty(32, 64))
    assert [cubin.tensor_cores for cubin in built.cubins] == [TF32_MATMUL in features, TF32_CONV in features]


def test_a_kernel_of_more_than_two_billion_elements_counts_in_64_bits():
    (cubin,) = build_for(gpu_target(90), torch.neg, torch.empty(1, dtype=torch.int8).expand(3, 1 << 30)).cubins
    assert "tl.program_id(0)" in cubin.source and ".to(tl.int64)" in cubin.source
