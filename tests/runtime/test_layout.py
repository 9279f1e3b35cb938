import pytest

from firesteel import UnsupportedError
from firesteel.pytorch import torch_private
from firesteel.runtime.layout import layout


def test_a_field_that_cannot_be_found_is_named(monkeypatch):
    monkeypatch.setattr(torch_private, "version_of", lambda x: 12345)
    with pytest.raises(UnsupportedError, match="cannot find a tensor's version in the memory of torch"):
        layout.__wrapped__()
