import pytest

import firesteel
from firesteel.driver.options import Options, resolve_options


def test_unknown_option_lists_the_known_ones():
    with pytest.raises(TypeError, match=r"no option 'stirct'.*dynamic, strict, freeze, target"):
        firesteel.compile(abs, stirct=True)


@pytest.mark.parametrize("options", [{"strict": 1}, {"dynamic": "yes"}, {"target": "sse2"}, {"freeze": None}])
def test_bad_value_lists_the_choices(options):
    with pytest.raises(ValueError, match=r"is not valid\. Choose from"):
        firesteel.compile(abs, **options)


def test_environment_sets_defaults_that_arguments_override(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_STRICT", "1")
    monkeypatch.setenv("FIRESTEEL_TARGET", "AVX2")
    assert resolve_options({}) == Options(strict=True, target="avx2")
    assert resolve_options({"strict": False}) == Options(target="avx2")


def test_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_DYNAMIC", "maybe")
    with pytest.raises(ValueError, match="FIRESTEEL_DYNAMIC=maybe"):
        resolve_options({})
