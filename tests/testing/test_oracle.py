"""The harness passes right backends, and catches wrong ones."""

import pytest
import torch
from torch import nn

from refcompiler.testing.adapters import Adapter, Compiled, DynamoBackend, Placement
from refcompiler.testing.cases import Case, Cases, Dynamic, Net, Random
from refcompiler.testing.outcomes import Refused
from refcompiler.testing.runner.execution import run_case

X, HALF = Random(16, 64), Random(16, 64, dtype=torch.float16)
NAN, INF = float("nan"), float("inf")


def judge(model, backend, *args, claims=None, placement=Placement(), **fields):  # noqa: B008
    """The verdict on a backend that computes `backend` when it is asked for `model`."""
    adapter = Adapter()
    vars(adapter).update(name="test", **claims or {})
    adapter.compile = lambda request: Compiled(backend, lambda: placement)
    result = run_case(Case("case", model, args, **fields), adapter, torch.device("cpu"))
    return f"{result.outcome.value}: {result.message}"


def tf32(x):
    return (x.view(torch.int32) & ~0x1FFF).view(torch.float32)


def product_in_half(x, y):
    total = torch.zeros(x.shape[0], y.shape[1]).half()
    for start in range(0, x.shape[1], 16):
        total = (total + x[:, start : start + 16].float() @ y[start : start + 16].float()).half()
    return total


def test_other_correct_algorithms_pass():
    assert judge(torch.sigmoid, lambda x: 0.5 + 0.5 * (x / 2).tanh(), X) == "passed: "
    assert (
        judge(lambda x: x * x + x, lambda x: (x.float() * (x.float() + 1)).half(), HALF)
        == "passed: "
    )


def smoothed(z):
    return torch.fft.ifft(torch.fft.fft(z) / 3)


@pytest.mark.parametrize(
    ("backend", "verdict"),
    [
        (lambda z: z / 3, "passed: "),
        (lambda z: (z.conj_physical() / 3).conj(), "passed: "),
        (lambda z: z.conj() / 3, "is too far from float64"),
        (lambda z: z / 3 + 1e-4j, "is too far from float64"),
        (lambda z: torch.view_as_real(z / 3), "but eager gives a torch.complex64"),
        (lambda z: z.div_(3).clone(), "args[0]"),
    ],
)
def test_a_complex_result_is_held_to_the_bounds_of_its_floats(backend, verdict):
    assert verdict in judge(smoothed, backend, Random(4, 16, dtype=torch.complex64))


@pytest.mark.parametrize("size", range(1000, 1040))
def test_a_sum_that_cancels_may_be_taken_in_any_order(size):
    def one_by_one(x):
        return torch.tensor(x.numpy().cumsum()[-1])

    assert judge(torch.sum, one_by_one, Random(size, then=lambda x: x - x.mean())) == "passed: "


@pytest.mark.parametrize("size", range(1000, 1010))
def test_a_complex_sum_that_cancels_may_be_taken_in_any_order_but_must_be_whole(size):
    def one_by_one(x):
        return torch.tensor(x.numpy().cumsum()[-1])

    terms = Random(size, dtype=torch.complex64, then=lambda x: x - x.mean())
    assert judge(torch.sum, one_by_one, terms) == "passed: "
    assert judge(torch.sum, lambda x: one_by_one(x[1:]), terms).startswith("wrong")


@pytest.mark.parametrize("product", [torch.mm, lambda a, b: torch.vdot(a[0], b[0])])
def test_the_noise_of_a_product_keeps_its_conjugate(product):
    z = Random(4, 4, dtype=torch.complex64)
    assert judge(lambda a, b: product(a, b.conj()), product, z, z).startswith("wrong")


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(8, dtype=torch.complex64))

    def forward(self, z):
        return self.total.add_(z * z) * 2


@pytest.mark.parametrize(("decay", "verdict"), [(1, "passed"), (0.99, "wrong: call 2")])
def test_a_complex_buffer_keeps_its_state_in_the_float64_run(decay, verdict):
    own = Accumulator()

    def backend(z):
        own.total *= decay
        return own(z)

    assert judge(Net(Accumulator), backend, Random(8, dtype=torch.complex64)).startswith(verdict)


LONG_SUMS = {
    "sum": (lambda x: x.sum(1, True), lambda x, total: total(x)),
    "softmax": (lambda x: x.softmax(1), lambda x, total: x.exp() / total(x.exp())),
    "norm": (lambda x: x.norm(dim=1, keepdim=True), lambda x, total: total(x * x).sqrt()),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_long_sum_of_one_sign_may_be_taken_one_by_one_but_must_be_whole(name):
    def one_by_one(terms):
        return torch.tensor(terms.numpy().cumsum(1)[:, -1:])

    (model, written_out), x = LONG_SUMS[name], Random(8, 70_001, within=(1, 2))
    assert judge(model, lambda x: written_out(x, one_by_one), x) == "passed: "
    tail_lost = judge(model, lambda x: written_out(x, lambda t: t[:, :-7].sum(1, True)), x)
    assert tail_lost.startswith("wrong")


def test_a_norm_about_a_large_mean_may_sum_one_by_one_but_not_in_one_pass():
    def norm(x, variance):
        centred = x - torch.tensor(x.numpy().cumsum(1)[:, -1:]) / 64
        return centred / (variance(x, centred) + 1e-5).sqrt()

    def two_passes(x, centred):
        return centred.square().mean(1, True)

    def one_pass(x, centred):
        return (x.square().mean(1, True) - x.mean(1, True).square()).abs()

    model, x = nn.LayerNorm(64, elementwise_affine=False), Random(4, 64, within=(1e3, 1e3 + 1))
    assert judge(model, lambda x: norm(x, two_passes), x) == "passed: "
    assert judge(model, lambda x: norm(x, one_pass), x).startswith("wrong")


def one_element_off(x):
    result = x.sin()
    result[3, 5] += 3e-5
    return result


WRONG = {
    "slightly off": (torch.sin, lambda x: x.sin() * (1 + 1e-5), X, "RMS error"),
    "one element": (torch.sin, one_element_off, X, "worst element [3, 5]"),
    "through half": (torch.sin, lambda x: x.half().sin().float(), X, "too far from float64"),
    "bfloat16 for half": (torch.sin, lambda x: x.bfloat16().sin().half(), HALF, "too far"),
    "biased variance": (lambda x: x.var(1), lambda x: x.var(1, correction=0), HALF, "too far"),
    "dtype": (torch.sin, lambda x: x.sin().double(), X, "is a torch.float64 tensor"),
    "shape": (torch.sin, lambda x: x.sin()[None], X, "shape (1, 16, 64)"),
    "structure": (lambda x: (x.sin(),), lambda x: [x.sin()], X, "nested as"),
    "integer": (
        lambda x: x + 1,
        lambda x: (x.double() + 1).long(),
        torch.tensor([2**53 + 2]),
        "exactly",
    ),
    "plain value": (lambda x: (x + 1, 2), lambda x: (x + 1, 3), X, "is 3, but eager gives 2"),
    "dropped NaN": (
        torch.relu,
        lambda x: x.nan_to_num().relu(),
        torch.tensor([NAN, 1]),
        "NaN or infinity",
    ),
    "new NaN": (torch.exp, lambda x: x.exp() + 0 * x, torch.tensor([-INF, 1]), "NaN or infinity"),
    "sign of infinity": (torch.neg, torch.clone, torch.tensor([INF]), "NaN or infinity"),
    "lost mutation": (lambda x: x.add_(1) * 2, lambda x: (x + 1) * 2, X, "args[0]"),
    "new mutation": (lambda x: x.sin(), lambda x: x.sin_().clone(), X, "args[0]"),
    "new alias": (lambda x: x * 1, lambda x: x, X, "output shares memory with args[0]"),
    "lost alias": (lambda x: x[0], lambda x: x[0].clone(), X, "does not share memory"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_fault_is_caught_and_described(name):
    model, backend, argument, hint = WRONG[name]
    verdict = judge(model, backend, argument)
    assert verdict.startswith("wrong: ")
    assert hint in verdict


def test_a_reused_buffer_and_a_shared_constant_are_caught():
    buffer, constant = torch.empty(16, 64), torch.zeros(3)
    assert "overwrote an output" in judge(torch.sin, lambda x: torch.sin(x, out=buffer), X)
    assert judge(lambda x: torch.zeros(3), lambda x: constant, X).startswith("wrong: call 2")


def test_a_fused_chain_may_avoid_eagers_overflow():
    large = Random(8, dtype=torch.float16, within=(300, 400))
    assert judge(lambda x: x * x / x, torch.clone, large) == "passed: "


def test_casts_inside_the_model_set_the_floor():
    assert judge(lambda x: x.half().sin().float(), torch.sin, X) == "passed: "


def test_tf32_passes_only_if_declared_and_only_for_products():
    declared = {"tf32": True, "options": ["disable_tf32"]}
    operands = torch.mm, lambda x, y: tf32(x) @ tf32(y), X, Random(64, 16)
    assert judge(*operands).startswith("wrong")
    assert judge(*operands, claims=declared) == "passed: "
    assert judge(*operands, claims=declared, options={"disable_tf32": True}).startswith("wrong")
    assert judge(torch.sin, lambda x: tf32(x).sin(), X, claims=declared).startswith("wrong")


def test_half_accumulation_passes_only_if_declared():
    declared = {"half_accumulation": True, "options": ["use_fp32_acc"]}
    shapes = (16, 16384), (16384, 16)
    operands = torch.mm, product_in_half, *(Random(*shape, dtype=torch.float16) for shape in shapes)
    assert judge(*operands).startswith("wrong")
    assert judge(*operands, claims=declared) == "passed: "
    assert judge(*operands, claims=declared, options={"use_fp32_acc": True}).startswith("wrong")


def test_open_results_are_checked_by_what_they_fix():
    ties = torch.tensor([5.0, 1, 5])
    by_value = {"observe": lambda indices, x: x[indices]}
    assert judge(torch.argmax, lambda x: torch.tensor(2), ties, **by_value) == "passed: "
    assert judge(torch.argmax, lambda x: torch.tensor(1), ties, **by_value).startswith("wrong")


@pytest.mark.parametrize(
    ("placement", "fields", "verdict"),
    [
        (
            Placement(1, [["aten.sin.default"]], {}),
            {"segments": 1, "accelerated": ["sin"]},
            "passed",
        ),
        (Placement(1, [["aten.sin.default"]], {}), {"segments": 2}, "wrong: expected 2 segments"),
        (
            Placement(1, [["aten.sin.default"]], {}),
            {"in_pytorch": ["sin"]},
            "wrong: sin must run in",
        ),
        (
            Placement(1, [["aten.sinh.default"]], {}),
            {"accelerated": ["sin"]},
            "wrong: no segment holds",
        ),
        (Placement(1, [], {"aten.sin.default": "why"}), {}, "fallback: aten.sin.default: why"),
        (Placement(1, [], {"aten.sin.default": "why"}), {"may_fall_back": True}, "passed"),
        (Placement(0), {}, "fallback: the backend was never called"),
        (Placement(), {"segments": 2}, "passed"),
        (Placement(), {"output_dtypes": [torch.half]}, "wrong: call 1: output is a torch.float32"),
    ],
)
def test_placement_and_promised_dtypes(placement, fields, verdict):
    claims = {"reports_segments": placement.segments is not None, "forced_fallback": True}
    found = judge(torch.sin, torch.sin, X, claims=claims, placement=placement, **fields)
    assert found.startswith(verdict)


def test_dynamic_cases_compile_once_and_run_at_the_bounds():
    spec, sizes = Random(Dynamic(2, 3, 7)), []
    assert judge(torch.sin, lambda x: sizes.append(len(x)) or x.sin(), spec) == "passed: "
    assert set(sizes) == {2, 3, 7}
    assert "compiled 3 times" in judge(torch.sin, torch.sin, spec, placement=Placement(3))


@pytest.mark.parametrize(
    ("claims", "argument", "fields", "missing"),
    [
        ({"dtypes": [torch.float32]}, HALF, {}, "torch.float16"),
        ({"dynamic_shapes": False}, Random(Dynamic(2, 3, 4)), {}, "dynamic shapes"),
        ({}, X, {"options": {"dryrun": True}}, "the option dryrun"),
        ({"doors": ["export"]}, X, {"breaks_graph": True}, "graph breaks"),
    ],
)
def test_what_is_not_claimed_is_skipped(claims, argument, fields, missing):
    verdict = judge(torch.sin, None, argument, claims=claims, **fields)
    assert verdict == f"skipped: test does not claim {missing}"


@pytest.mark.parametrize(
    ("error", "outcome"),
    [(Refused("no"), "unsupported"), (AssertionError(), "error"), (MemoryError(), "crashed")],
)
def test_exceptions_through_dynamo(error, outcome):
    def backend(gm, example_inputs):
        raise error

    result = run_case(
        Case("case", Net(nn.Tanh), [X]), DynamoBackend("test", backend), torch.device("cpu")
    )
    assert result.outcome.value == outcome


def test_reaching_the_recompile_limit_is_an_error():
    case = Case("case", torch.sin, [X], more=[(Random(*[2] * rank),) for rank in range(12)])
    result = run_case(case, DynamoBackend("test", lambda gm, _: gm), torch.device("cpu"))
    assert result.outcome.value == "error"
    assert "recompile" in result.message.lower()


@pytest.mark.parametrize(
    ("name", "fields"), [("twice", {}), ("a b", {}), ("new", {"tier": "slow"})]
)
def test_a_malformed_case_is_refused(name, fields):
    cases = Cases("area")
    cases.add("twice", torch.sin, X)
    with pytest.raises(ValueError, match=f"area/{name}"):
        cases.add(name, torch.sin, X, **fields)


def half_beside_single(x):
    return x.half().sin(), x.sin()


def written_through_a_view(x):
    y = x * 2
    y[0].copy_(x[0].half().sin())
    return y, x.sin()


@pytest.mark.parametrize("model", [half_beside_single, written_through_a_view])
def test_each_result_of_a_bundle_is_held_to_the_precision_that_went_into_it(model):
    def off_in(place):
        return lambda x: tuple(y * (1 + 2**-11 * (at == place)) for at, y in enumerate(model(x)))

    assert judge(model, off_in(0), X, bundled=True) == "passed: "
    assert "output[1] is too far" in judge(model, off_in(1), X, bundled=True)
    assert judge(model, off_in(1), X) == "passed: "


def test_a_python_number_passes_its_precision_on():
    def model(x, error=0.0):
        return (x[0, 0].half().sin().item() + 2) * x.new_ones(3) * (1 + error)

    assert judge(model, lambda x: model(x, 2**-11), X, bundled=True) == "passed: "
