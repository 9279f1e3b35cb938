import os

import pytest
import torch

import firesteel

pytest.register_assert_rewrite("support", "exports", "hard_case_runs")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """The run has one cache of its own, and none of the user's defaults."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("FIRESTEEL_")]:
            patch.delenv(name)
        patch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def compile_with_backend():
    """`torch.compile` with firesteel behind it and nothing remembered from other tests."""
    from firesteel.api.backend import backend

    def compile(program, *, dynamic=None, **options):
        named = "firesteel" in torch.compiler.list_backends()  # not in a bare checkout, which `./gpu` runs from
        return torch.compile(program, backend="firesteel" if named else backend, dynamic=dynamic, options=options)

    torch.compiler.reset()
    yield compile
    torch.compiler.reset()


@pytest.fixture(params=["direct", "backend"])
def compile_with(request):
    """Each entry point in turn."""
    return firesteel.compile if request.param == "direct" else request.getfixturevalue("compile_with_backend")
