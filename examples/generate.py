"""Generates text with a pretrained model in two ways, and checks each against eager's tokens."""

import tempfile
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import refcompiler

NAME, MAX_PROMPT, MAX_LENGTH, NEW_TOKENS = "distilbert/distilgpt2", 64, 128, 12


class Decoder(nn.Module):
    """A model and its KV cache. Each call takes the next tokens, and scores the one after them."""

    def __init__(self, model: nn.Module, first_token: torch.Tensor) -> None:
        super().__init__()
        self.model, self.cache = model, StaticCache(model.config, MAX_LENGTH)
        self(first_token)  # the cache allocates its tensors, which become the module's state

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, past_key_values=self.cache, logits_to_keep=1).logits[:, -1]


def generate(decoder: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    for buffer in decoder.buffers():  # empties the cache
        buffer.zero_()
    pieces = [tokens]
    for _ in range(NEW_TOKENS):
        pieces.append(decoder(pieces[-1]).argmax(-1, keepdim=True))
    return torch.cat(pieces, 1)


torch.set_grad_enabled(False)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).eval().to(device)
prompt = tokenizer("The capital of France is", return_tensors="pt").input_ids.to(device)
greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
expected = model.generate(prompt, **greedy)

# The model's own `generate`, through torch.compile.
compiled = refcompiler.compile(model, ir="torch_compile")
tokens = compiled.generate(prompt, cache_implementation="static", **greedy)
print("generate():", tokenizer.decode(tokens[0]))
assert torch.equal(tokens, expected)

# One exported module for the prompt and for each step. It runs without transformers once saved.
lengths = refcompiler.Input(
    min_shape=(1, 1), opt_shape=(1, 1), max_shape=(1, MAX_PROMPT), dtype=torch.int64
)
exported = refcompiler.compile(Decoder(model, prompt[:, :1]).eval(), inputs=[lengths])
with tempfile.TemporaryDirectory() as folder:
    refcompiler.save(exported, Path(folder, "decoder.rcm"))
    loaded = refcompiler.load(Path(folder, "decoder.rcm"))
print(refcompiler.explain(loaded).splitlines()[1])
refcompiler.runtime.warm_up(loaded)
for _ in range(2):
    tokens = generate(loaded, prompt)
    print("exported:", tokenizer.decode(tokens[0]))
    assert torch.equal(tokens, expected)
