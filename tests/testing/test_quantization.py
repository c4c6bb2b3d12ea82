"""The oracle excuses one step at a rounding boundary, and nothing else."""

import dataclasses

import pytest
import torch

from conformance.quantization import test_recipes
from conformance.quantization.recipes import FP8, INT8, PT2E
from refcompiler.testing import adapters
from refcompiler.testing.runner.execution import run_case

from .test_oracle import judge
from .test_specification import CPU, Runs

# Only the first value is at a boundary, of INT8 and of FP8. It rounds down, to 8.
X = torch.tensor([[8.499999, 3.0], [2.0, 7.0], [5.0, 1.0]])
QUANTIZERS = {
    "pt2e": lambda x: PT2E.quantize_per_tensor(x, 1.0, 0, *INT8),
    "float8": lambda x: x.to(FP8),
    "matmul": lambda x: torch.fake_quantize_per_tensor_affine(x, 1.0, 0, -128, 127) @ X.t(),
}


@pytest.mark.parametrize("name", QUANTIZERS)
@pytest.mark.parametrize(
    ("row", "steps", "exact_casts", "outcome"),
    [
        (0, 1, False, "passed"),
        (0, 3, False, "wrong"),
        (1, 1, False, "wrong"),
        (0, 1, True, "wrong"),
    ],
)
def test_only_a_value_at_a_boundary_may_move(name, row, steps, exact_casts, outcome):
    model, shift = QUANTIZERS[name], torch.zeros_like(X)
    shift[row, 0] = steps
    verdict = judge(model, lambda x: model(x + shift), X, exact_casts=exact_casts)
    assert verdict.startswith(outcome), verdict


def test_a_quantised_value_may_not_move_two_steps():
    model = QUANTIZERS["pt2e"]
    assert "one step at a rounding" in judge(model, lambda x: model(x + 2 * (x > 8)), X)


def test_a_row_that_no_boundary_reaches_keeps_its_bound():
    model, factors = QUANTIZERS["matmul"], torch.tensor([[1], [1.0001], [1]])
    assert judge(model, lambda x: model(x) * factors, X).startswith("wrong")


@pytest.mark.parametrize(
    "name",
    [
        "int8-weights-channel/linear-wide/float16",
        "int8-static/gpt2/float32",
        "uint8-static/conv2d-norm/float32",
        "int_mm-dynamic/linear-wide/float32",
        "scaled_mm-static/linear-wide/float32",
        "int4pack_mm/linear-wide/bfloat16",
        "torchao-int8-dynamic/linear-wide/float32",
        "torchao-fp8-weights/linear-wide/bfloat16",
    ],
)
def test_the_float_model_fails_and_the_quantised_one_passes(name):
    case = test_recipes.cases.get(f"quantized/{name}", CPU)
    for package in case.needs:
        pytest.importorskip(package)
    unquantized = dataclasses.replace(case, model=dataclasses.replace(case.model, then=None))
    result = run_case(case, Runs(unquantized.build(CPU)), CPU)
    assert (result.outcome, result.violates) == ("wrong", ["1.1", "8.3"])
    assert run_case(case, adapters.load("aot_eager"), CPU).outcome == "passed"
