"""Compile two pretrained models, each to one TensorRT segment, and check them against eager.

Needs `transformers`, and downloads about 200 MB on the first run.
"""

import torch
from transformers import AutoModel, AutoModelForImageClassification, AutoTokenizer

import refcompiler

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


@torch.no_grad()
def check(name, model, compiled, **inputs):
    actual, expected = compiled(**inputs)[0], model(**inputs)[0]
    error = float((actual - expected).norm() / expected.norm())
    segments = [child for child, _ in compiled.named_children()]
    print(f"{name}: relative error {error:.1e}; {refcompiler.explain(compiled).splitlines()[1]}")
    # TensorRT multiplies float32 at TF32 precision, about three decimal digits.
    assert error < 5e-3
    assert segments == ["_run_on_acc_0"]


name = "microsoft/resnet-50"
resnet = AutoModelForImageClassification.from_pretrained(name).eval().to(device)
image = torch.randn(1, 3, 224, 224, device=device)
compiled = refcompiler.compile(resnet, kwarg_inputs={"pixel_values": image})
check(name, resnet, compiled, pixel_values=image)

# One engine takes any batch of up to 8 sentences of up to 128 tokens.
name = "sentence-transformers/all-MiniLM-L6-v2"
minilm, tokenizer = (
    AutoModel.from_pretrained(name).eval().to(device),
    AutoTokenizer.from_pretrained(name),
)
tokens = refcompiler.Input(
    min_shape=(1, 2), opt_shape=(2, 16), max_shape=(8, 128), dtype=torch.int64
)
compiled = refcompiler.compile(minilm, kwarg_inputs={"input_ids": tokens, "attention_mask": tokens})
for sentences in (
    ["One engine."],
    ["Short.", "A longer sentence, which pads the others.", "Third"],
):
    batch = tokenizer(sentences, padding=True, return_token_type_ids=False, return_tensors="pt")
    check(name, minilm, compiled, **batch.to(device))
