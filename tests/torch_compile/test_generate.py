"""transformers' `generate` runs on engines, and gives eager's tokens."""

import itertools

import pytest
import torch

import refcompiler
from refcompiler.runtime import controls

from ..models import DEVICE

transformers = pytest.importorskip("transformers")

WORDS = {"vocab_size": 128, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
LLAMA = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
T5 = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4}
WHISPER = {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 12, "init_std": 0.2}
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 96}
WHISPER |= {"begin_suppress_tokens": None, "eos_token_id": 2}
MODELS = {
    "GPT2LMHeadModel": {"n_embd": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
    "LlamaForCausalLM": LLAMA,
    "Qwen3ForCausalLM": LLAMA,
    "T5ForConditionalGeneration": {**T5, "decoder_start_token_id": 1},
    "WhisperForConditionalGeneration": {**WHISPER, "decoder_start_token_id": 1},
}
IN_CI = [("T5ForConditionalGeneration", "static")]


def model_and_prompt(name):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**WORDS | MODELS[name])).eval().to(DEVICE)
    if name.startswith("Whisper"):
        return model, {"input_features": torch.randn(2, 8, 24, device=DEVICE)}
    tokens = torch.randint(3, 128, (2, 6), device=DEVICE)
    tokens[0, :2] = 0
    return model, {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def assert_generates(compiled, model, prompt, cache, count=5):
    """Eager is forced to take the same tokens, since a near tie may go either way."""
    options = {"max_new_tokens": count, "min_new_tokens": count, "cache_implementation": cache}
    options |= {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    got = compiled.generate(**prompt, **options)
    taken = iter(got.sequences[:, -count:].T)
    forced = [lambda _, scores: scores.scatter(1, next(taken)[:, None], 1e9)]
    wanted = model.generate(**prompt, **options, logits_processor=forced, disable_compile=True)
    got, wanted = (torch.stack(x.logits) for x in (got, wanted))
    assert len(got) == count
    assert (got - wanted).norm() < 1e-2 * wanted.norm()  # TF32, through two layers


@pytest.mark.parametrize(
    ("name", "cache"),
    [
        pytest.param(*pair, marks=[pytest.mark.slow] * (pair not in IN_CI))
        for pair in itertools.product(MODELS, ["static", "dynamic"])
    ],
)
def test_generate_runs_on_engines(name, cache):
    model, prompt = model_and_prompt(name)
    compiled = refcompiler.compile(model, "torch_compile", pass_through_build_failures=True)
    assert_generates(compiled, model, prompt, cache)
    graphs = controls.compiled_modules(compiled)
    # A static cache's counters start on the CPU, and PyTorch moves them.
    left = {(op, why) for graph in graphs for op, _, why in graph.summary.fallbacks}
    assert {op for op, _ in left} <= {"aten.to.dtype_layout", "aten._to_copy.default"}, left
    assert_generates(compiled, model, prompt, cache)
    assert controls.compiled_modules(compiled) == graphs
    assert 2 <= len(graphs) <= 4
    if cache == "static":
        step = graphs[-1].convention
        caches = [
            i for i, x in enumerate(step.signature.specs) if len(x.sizes) == 4 and x.sizes[1] > 1
        ]
        assert set() < set(caches) <= set(step.resident)
    with torch.profiler.profile() as profile:
        compiled.generate(**prompt, max_new_tokens=5, cache_implementation=cache)
    assert not {event.name for event in profile.events()} & {"aten::linear", "aten::addmm"}


def test_prefill_and_decoding_hold_one_copy_of_the_weights():
    model, prompt = model_and_prompt("LlamaForCausalLM")
    compiled = refcompiler.MutableTorchTensorRTModule(model)
    assert_generates(compiled, model, prompt, "dynamic", count=40)
    graphs = controls.compiled_modules(compiled)
    assert len(graphs) == 3  # the prompt, the first step, and all later steps
    held = [x for graph in graphs for x in vars(graph.body).values() if torch.is_tensor(x)]
    matrices = sum(x.nbytes for x in model.parameters() if x.dim() == 2)
    assert sum(x.nbytes for x in held) == 3 * matrices
    assert sum({x.data_ptr(): x.nbytes for x in held}.values()) == matrices
