"""Autocast two pretrained encoders to float16 within a 1% error budget, versus plain `.half()`.

Needs `transformers`, and downloads about 400 MB on the first run.
"""

import copy

import torch
from transformers import AutoModel, AutoTokenizer, T5EncoderModel

import refcompiler

BUDGET = 1e-2
SENTENCES = [
    "Translate to German: the bridge is closed until Monday.",
    "What is the boiling point of water at sea level?",
    "The committee met twice and reached no decision.",
    "Summarize: rain fell all week, and the river rose by two metres.",
    "A compiler turns one program into another.",
    "Is 91 a prime number? Explain your answer.",
    "She packed a map, a torch and far too many socks.",
    "Prices rose 3.4% in March, after 2.9% in February.",
    "Name three moons of Jupiter.",
    "The soup needs more salt, and less time on the stove.",
    "Review: slow to start, but the last act is worth the wait.",
    "Water the seedlings each morning until they take root.",
]
device = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def worst_error(candidate, model, batches):
    pairs = [(candidate(**batch)[0].float(), model(**batch)[0]) for batch in batches]
    errors = torch.stack([(actual - exact).norm() / exact.norm() for actual, exact in pairs])
    return float(errors.max())


for name, kind in {
    "google/flan-t5-small": T5EncoderModel,
    "sentence-transformers/all-MiniLM-L6-v2": AutoModel,
}.items():
    model, tokenizer = (
        kind.from_pretrained(name).eval().to(device),
        AutoTokenizer.from_pretrained(name),
    )
    tokens = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)
    *calibration, held_out = (
        {key: tokens[key][start : start + 4] for key in ("input_ids", "attention_mask")}
        for start in (0, 4, 8)
    )
    compiled = refcompiler.compile(
        model,
        kwarg_inputs=calibration[0],
        autocast_tolerance=BUDGET,
        autocast_calibration_dataloader=calibration,
    )
    error = worst_error(compiled, model, calibration)
    print(name)
    for line in refcompiler.explain(compiled).splitlines():
        if line.startswith("Autocast") or "TensorRT segment" in line:
            print(f"  {line}")
    print(f"  error {error:.1e}; on other sentences {worst_error(compiled, model, [held_out]):.1e}")
    halved = copy.deepcopy(model).half()
    print(f"  plain .half() in eager: {worst_error(halved, model, calibration):.1e}")
    assert error <= BUDGET
