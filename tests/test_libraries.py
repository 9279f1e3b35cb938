"""Other libraries take a compiled module for the original. Every model is tiny and random, so nothing is downloaded."""

import copy

import diffusers
import peft
import pytest
import torch
import torchvision
import transformers
from sentence_transformers import SentenceTransformer
from support import assert_same
from torch import nn

import firesteel

SENTENCES = ["a b c", "c a d e b b a", "e d"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcde"]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2]])


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_compiled(fast, most):
    report = fast.report()
    assert 0 < report.variants <= most and not report.eager_calls, report


def tokenizer():
    return transformers.BertTokenizer(vocab={word: at for at, word in enumerate(WORDS)})


def bert(kind):
    """The weights are large, so that each sentence has an answer of its own."""
    return kind(transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.5, **SIZES)).eval()


def llama():
    config = transformers.LlamaConfig(vocab_size=32, eos_token_id=None, initializer_range=0.2, **SIZES)
    return transformers.LlamaForCausalLM(config).eval()


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config).eval()


def test_a_transformers_pipeline():
    def classify(model):
        pipeline = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer(), device="cpu")
        answers = pipeline(SENTENCES)
        return [x["label"] for x in answers], torch.tensor([x["score"] for x in answers])

    model = bert(transformers.BertForSequenceClassification)
    fast = firesteel.compile(model, strict=True)
    assert_same(classify(fast), classify(model))
    assert_compiled(fast, 2)


def test_generate_with_a_cache_takes_any_prompt_in_a_few_variants():
    model = llama()
    fast = firesteel.compile(model, strict=True)
    settings = {"max_new_tokens": 6, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    for length in (3, 5, 8, 13, 4):
        prompt = torch.randint(32, (1, length))
        got, want = fast.generate(prompt, **settings), model.generate(prompt, **settings)
        assert_same((got.sequences, got.logits), (want.sequences, want.logits))
    assert_compiled(fast, 4)


def test_a_peft_model_follows_its_adapter():
    model = with_lora(llama())
    twin, fast = copy.deepcopy(model), firesteel.compile(model, strict=True)

    def logits():
        assert_same(got := fast(input_ids=IDS).logits, twin(input_ids=IDS).logits)
        return got

    adapted = logits()
    for change in ("merge_adapter", "unmerge_adapter"):
        getattr(fast, change)()
        getattr(twin, change)()
        logits()
    with fast.disable_adapter(), twin.disable_adapter():
        assert not torch.allclose(logits(), adapted, atol=1e-2)
    logits()
    assert_compiled(fast, 5)


@torch.enable_grad()
def test_peft_adapts_and_trains_a_compiled_model():
    def train(model):
        torch.manual_seed(1)
        adapted = with_lora(model)
        loss = adapted(input_ids=IDS, labels=IDS).loss
        loss.backward()
        return loss.detach(), {name: x.grad for name, x in adapted.named_parameters() if x.requires_grad}

    model = llama()
    twin, fast = copy.deepcopy(model), firesteel.compile(model, strict=True)
    got, want = train(fast), train(twin)
    assert len(want[1]) == 4 and all(x.any() for x in want[1].values())
    assert_same(got, want)
    assert_compiled(fast, 1)


def test_sentence_transformers_encode(tmp_path):
    bert(transformers.BertModel).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    model = SentenceTransformer(str(tmp_path), device="cpu", local_files_only=True)
    fast = firesteel.compile(model, strict=True)
    for text in (SENTENCES, SENTENCES[:2], SENTENCES[0]):
        assert_same(fast.encode(text, convert_to_tensor=True), model.encode(text, convert_to_tensor=True))
    assert_compiled(fast, 3)


def test_a_diffusers_pipeline():
    def draw(unet):
        pipeline = diffusers.DDIMPipeline(unet=unet, scheduler=diffusers.DDIMScheduler())
        images = pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=4, output_type="np").images
        return torch.from_numpy(images)

    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8,),
        norm_num_groups=2,
        layers_per_block=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    ).eval()
    fast = firesteel.compile(unet, strict=True)
    assert_same(draw(fast), draw(unet), atol=1e-3)  # each step magnifies the rounding of the one before
    assert_compiled(fast, 1)


@pytest.mark.parametrize("name", ["EulerDiscreteScheduler", "FlowMatchEulerDiscreteScheduler"])
def test_a_scheduler_advances_without_using_up_variants(name):
    ours, theirs = getattr(diffusers, name)(), getattr(diffusers, name)()
    for scheduler in (ours, theirs):
        scheduler.set_timesteps(25)
        scheduler.set_begin_index(0)  # otherwise the first step searches for it with `nonzero`
    step = firesteel.compile(ours.step, strict=True)
    got = want = torch.randn(1, 4, 8, 8)
    for done, time in enumerate(theirs.timesteps, 1):
        got, want = step(got * 0.1, time, got).prev_sample, theirs.step(want * 0.1, time, want).prev_sample
        assert_same(got, want)
        assert ours.step_index == theirs.step_index == done
    assert_compiled(step, 4)


def test_faster_rcnn_steps_down_with_its_backbone_compiled():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, stride=4), nn.ReLU(), nn.Conv2d(8, 8, 3, stride=2))
    backbone.out_channels = 8
    detection = torchvision.models.detection
    model = detection.FasterRCNN(
        backbone,
        min_size=64,
        max_size=64,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),)),
        rpn_post_nms_top_n_test=4,
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 2, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(8 * 2 * 2, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
    ).eval()
    fast, images = firesteel.compile(model), [torch.rand(3, 64, 64)]
    with pytest.warns(firesteel.FallbackWarning, match="modules that it calls are still compiled"):
        fast(images)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recording:
        got = fast(images)
    assert len(got[0]["boxes"])
    assert_same(got, model(images))
    ran = {event.name for event in recording.events()}
    assert "firesteel: Sequential" in ran and "aten::conv2d" not in ran
