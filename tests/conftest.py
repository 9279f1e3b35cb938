import os

import pytest
import torch

pytest.register_assert_rewrite("support")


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
