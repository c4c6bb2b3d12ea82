"""Quantises a pretrained classifier with torchao, compiles and saves it, and checks the result."""

import copy
import tempfile
from pathlib import Path

import torch
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import refcompiler

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEWS = ["A warm and clever film that I would gladly see again.", "Two hours that I want back."]

torch.set_grad_enabled(False)
device = "cuda" if torch.cuda.is_available() else "cpu"
original = AutoModelForSequenceClassification.from_pretrained(NAME).eval().to(device)
tokenizer = AutoTokenizer.from_pretrained(NAME)
text = tokenizer(REVIEWS, padding=True, return_token_type_ids=False, return_tensors="pt")
inputs = dict(text.to(device))

model = copy.deepcopy(original)
quantize_(model, Int8DynamicActivationInt8WeightConfig())

# The layers that lose the most are the ones to leave out, with `quantize_`'s `filter_fn`.
layers = refcompiler.compare_layers(model, kwarg_inputs=inputs, reference=original).layers
for layer in sorted(layers, key=lambda layer: -layer.error)[:3]:
    print(f"{layer.module} adds an error of {layer.error:.3f}")

compiled = refcompiler.compile(model, kwarg_inputs=inputs, require_full_compilation=True)
report = refcompiler.explain(compiled).splitlines()
print(report[1], report[-1], sep="\n")
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "classifier.rcm")
    refcompiler.save(compiled, path)
    print(f"The file has {path.stat().st_size / 1e6:.0f} MB")
    loaded = refcompiler.load(path)

actual = loaded(**inputs).logits
for name, module in (("quantised", model), ("float", original)):
    expected = module(**inputs).logits
    error = (actual - expected).norm() / expected.norm()
    print(f"Relative error against the {name} model in eager: {error:.1e}")
    assert error < 0.05
print([original.config.id2label[int(label)] for label in actual.argmax(1)])
assert actual.argmax(1).tolist() == [1, 0]
