"""Real architectures give eager's answers from C, and from a Python that has only NumPy."""

import pytest
import torch
from exports import answers_of, assert_close, build_driver, needs, run_driver, run_with_only_numpy

import firesteel

pytestmark = pytest.mark.usefixtures("no_grad")


def resnet18():
    model = pytest.importorskip("torchvision.models").resnet18().eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1), module.running_var.uniform_(0.8, 1.2)
    calls = [((torch.randn(1, 3, 224, 224),), {}) for _ in range(2)]
    return model, firesteel.compile(model), calls, calls[:1]


def minilm():
    """Its layers and heads, with fewer words."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=1000, **sizes)).eval()

    def text(length, padding):
        mask = (torch.arange(length) < length - padding).long()[None]
        return (), {"input_ids": torch.randint(1000, (1, length)), "attention_mask": mask}

    calls = [text(32, 5), text(2, 0), text(7, 3), text(65, 0), text(200, 41)]
    return model, firesteel.compile(model, dynamic=True), calls, calls[:1]


@pytest.fixture(scope="module", params=[resnet18, minilm])
def case(request, tmp_path_factory):
    torch.manual_seed(0)
    with torch.no_grad():
        model, fast, calls, examples = request.param()
        for args, kwargs in examples:
            fast(*args, **kwargs)
        paths = fast.export(tmp_path_factory.mktemp("export"), threads=2)
        return paths, calls, [model(*args, **kwargs) for args, kwargs in calls]


@needs("gcc")
def test_a_c_program_gets_eagers_answers(case):
    paths, calls, want = case
    build_driver(paths)
    assert_close(answers_of(run_driver(paths, calls, threads=3, callers=2))[1], want)
    assert paths["library"].stat().st_size < 1 << 20


def test_python_with_only_numpy_gets_eagers_answers(case):
    paths, calls, want = case
    got = run_with_only_numpy(paths, calls)
    assert_close(got, want)
    assert isinstance(want[0], torch.Tensor) or list(got[0]) == list(want[0].keys())
