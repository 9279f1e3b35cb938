"""The calls that reach the CUDA driver, as a mock of it sees them through ctypes."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
from mock_cuda import Driver

from firesteel.errors import LaunchError
from firesteel.ir.cubin import Cubin
from firesteel.ir.index import symbol
from firesteel.runtime.gpu import driver as binding
from firesteel.runtime.gpu import launcher

ADDRESSES, STREAM = [0x7F00_0000_0000, 0x7F00_0000_0200], 0x5600_0000_0010


def forget():
    for remembered in (binding.library, binding.primary_context, launcher._loaded):
        remembered.cache_clear()


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver.library}.__getitem__)
    forget()
    yield driver
    forget()


def cubin(**facts):
    return Cubin("", ("float16", "float16"), (symbol("s0"),), 8, hidden=2, binary=b"\x7fELF\0\0code", **facts)


def test_parameters_are_addresses_then_sizes_then_nulls(driver):
    launcher.Function(driver.know(cubin()), 0).launch(70_000, ADDRESSES, [2**33], STREAM)
    (launch,) = driver.launches
    assert (launch.blocks, launch.words, launch.stream) == (70_000, [*ADDRESSES, 2**33, 0, 0], STREAM)


def test_no_blocks_are_no_launch(driver):
    launcher.Function(driver.know(cubin()), 0).launch(0, ADDRESSES, [2], 0)
    assert driver.launches == []


def test_a_kernel_asks_for_large_shared_memory(driver):
    launcher.Function(driver.know(cubin(shared_bytes=96 << 10)), 0).launch(1, ADDRESSES, [2], 0)
    assert len(driver.launches) == 1


def test_equal_kernels_are_loaded_once_on_each_gpu(driver):
    for index in (0, 0, 1):
        launcher.Function(driver.know(cubin()), index)
    assert len(driver.functions) == len({function.context for function in driver.functions.values()}) == 2


def test_a_new_thread_gets_the_context(driver):
    function = launcher.Function(driver.know(cubin()), 0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function.launch, 1, ADDRESSES, [2], 0).result()
    assert len(driver.launches) == 1


def test_another_gpus_context_is_current_again_afterwards(driver):
    launcher.Function(driver.know(cubin()), 0)
    first = driver.context
    launcher.Function(cubin(), 1).launch(1, ADDRESSES, [2], 0)
    assert driver.context == first and len(driver.launches) == 1


def test_errors_name_the_call_and_the_cause(driver):
    with pytest.raises(LaunchError, match="cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE"):
        launcher.Function(cubin(), 0)
    with pytest.raises(LaunchError, match="cuFuncSetAttribute failed with CUDA_ERROR_INVALID_VALUE"):
        launcher.Function(driver.know(cubin(shared_bytes=200 << 10)), 0)
    function = launcher.Function(driver.know(cubin()), 0)
    with pytest.raises(LaunchError, match="takes 2 addresses and 1 sizes"):
        function.launch(1, ADDRESSES, [], 0)
    with pytest.raises(LaunchError, match="needs 4294967297 blocks"):
        function.launch(2**32 + 1, ADDRESSES, [2], 0)
    driver.run = lambda launch: 9999
    with pytest.raises(LaunchError, match="cuLaunchKernel failed with error 9999"):
        function.launch(1, ADDRESSES, [2], 0)


def test_a_missing_driver_is_named(driver, monkeypatch):
    def missing(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr(ctypes, "CDLL", missing)
    with pytest.raises(LaunchError, match=r"driver cannot be loaded: libcuda\.so\.1"):
        launcher.Function(cubin(), 0)
