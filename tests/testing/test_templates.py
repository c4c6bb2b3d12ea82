"""Templates, the cases that are made from them, and the checks of gradients."""

import itertools
import math
import textwrap

import pytest
import torch

from conformance.fusions import test_combinations, test_pairs, test_rewrites
from conformance.numerics import test_sizes
from conformance.ops import test_operands
from conformance.regressions import test_reported
from conformance.semantics import test_sequences
from refcompiler.testing import adapters
from refcompiler.testing.cases import Case, Cases, Net, Random
from refcompiler.testing.outcomes import Outcome, Refused
from refcompiler.testing.runner.execution import run_case
from refcompiler.testing.shrinking import random_graphs
from refcompiler.testing.templates import bundles, operands, parsing
from refcompiler.testing.templates.bundles import Axis
from refcompiler.testing.templates.programs import Setting

CPU = torch.device("cpu")
SUITE = [
    *test_operands.TEMPLATES,
    *test_operands.ARGUMENTS,
    *test_operands.SPECIALISED,
    *test_sizes.TEMPLATES,
    *test_rewrites.TEMPLATES,
    *test_combinations.TEMPLATES,
    *test_pairs.TEMPLATES,
    *test_sequences.TEMPLATES,
    *test_reported.TEMPLATES,
]


@pytest.fixture
def template(tmp_path):
    def template(text):
        (tmp_path / "a.txt").write_text(textwrap.dedent(text), encoding="utf-8")
        return parsing.read.__wrapped__(tmp_path)[0]

    return template


class Stands(adapters.Adapter):
    """Computes `function` of the model and the arguments, in place of the model."""

    name = "test"

    def __init__(self, function):
        self.function = function

    def compile(self, request):
        return adapters.Compiled(lambda *args: self.function(request.module, *args))


def test_each_is_a_product_and_vary_changes_one_thing_at_a_time(template):
    found = template("def t(): return each(1, 2) + vary(3, 4) + vary(5, vary(6, 7))").variants()
    texts = {x.text.removeprefix("return ").replace(" + ", ""): x.is_base for x in found}
    assert texts == {f"{n}{rest}": rest == "35" for n in "12" for rest in ("35", "45", "36")}


@pytest.mark.parametrize("counts", [(3,), (2, 3), (7, 8, 6), (1, 2, 2), (2, 2, 3, 2, 3, 3, 3, 3)])
def test_pairwise_has_every_two_choices_meet_in_few_programs(template, counts):
    choices = ", ".join(f"pairwise({', '.join(map(str, range(n)))})" for n in counts)
    found = template(f"def t(): return [{choices}]").variants()
    rows = [eval(x.text.removeprefix("return ")) for x in found]
    assert rows[0] == [0] * len(counts) and all(x.is_base for x in found)
    for a, b in itertools.combinations_with_replacement(range(len(counts)), 2):
        met = {(row[a], row[b]) for row in rows}
        assert len(met) == (counts[a] if a == b else counts[a] * counts[b])
    assert len(rows) <= 2 * math.prod(sorted(counts)[-2:])


def test_pairwise_is_expanded_in_each_variant(template):
    found = template("def t(): return each(1, 2) + vary(3, 4) + pairwise(5, 6)").variants()
    texts = {x.text.removeprefix("return ").replace(" + ", ""): x.is_base for x in found}
    assert texts == {a + b + c: b == "3" for a in "12" for b in "34" for c in "56"}


def test_a_template_of_the_full_tier_keeps_its_training_case(template):
    cases, found = Cases("area"), template("@full_tier\ndef t(): return X(2) * 2")
    bundles.add(cases, found, "inference", Axis())
    bundles.add(cases, found, "training", Axis(training=True))
    assert [case.tier for case in cases.by_id.values()] == ["full", "standard"]


@pytest.mark.parametrize(("sign", "outcome"), [(1, Outcome.UNSUPPORTED), (-1, Outcome.WRONG)])
def test_a_refused_op_hides_no_wrong_result_of_another(template, sign, outcome):
    def backend(model, *args):
        results = model(*args)
        if any("cos" in label for label in results):
            raise Refused("no cos")
        return {label: y * (sign if "tanh" in label else 1) for label, y in results.items()}

    found = template("def t(): return each(torch.cos, torch.sin, torch.tanh)(X(3))")
    result = run_case(bundles.bundle(found, Axis(), "id", CPU), Stands(backend), CPU)
    assert result.outcome is outcome and "no cos" in result.message
    assert ("tanh" in result.message) == (outcome is Outcome.WRONG)
    assert {"aten.cos", "aten.tanh"} <= {*result.ops}


@pytest.mark.parametrize(("count", "sizes"), [(1, []), (3, [1, 1, 1]), (17, [3] * 5 + [2])])
def test_the_pieces_of_a_case_have_each_program_once(count, sizes):
    pieces = bundles.divided(range(count))
    assert [len(piece) for piece in pieces] == sizes
    assert not pieces or [x for piece in pieces for x in piece] == [*range(count)]


def test_every_intermediate_and_weight_gets_another_reader(template):
    [variant] = template("def t(): x, w, k = X(2), W(2), 3; y = x * w; return y + k").variants()
    endings = [other.text.partition("return ")[2] for other in parsing.with_other_readers(variant)]
    assert endings == ["(y + k, y)", "(y + k, y * 2)", "(y + k, w + x.flatten()[0])"]


def test_a_twin_has_the_same_inputs_and_other_weights(template):
    found, cpu = template("def t(): return each(X(3) * W(3), -X(3))"), torch.device("cpu")
    case = bundles.bundle(found, Axis(twins=True), "twins", cpu)
    model, [((x,), _)] = case.build(cpu), case.calls(cpu, count=1)
    first, second = model.parameters()
    assert not torch.equal(first, second)
    torch.testing.assert_close([*model(x).values()], [x * first, x * second])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "line 1: a template is a `def`"),
        ("@fast\ndef t(): return 1", "fast is not one of"),
        ("def t(): return pairwise()", "a `pairwise` needs choices"),
        ("def t(): return pairwise(1, -pairwise(2, 3))", "none may hold another"),
    ],
)
def test_a_malformed_template_is_named(template, text, message):
    with pytest.raises(ValueError, match=f"a.txt.*{message}"):
        template(text)


@pytest.mark.parametrize("found", SUITE, ids=lambda found: found.name)
def test_eager_runs_every_program_in_float32(found):
    """A bundle leaves out what eager rejects, so a typo would otherwise go unnoticed."""
    axis = Axis(changes=True, other_readers=found in test_rewrites.TEMPLATES)
    reasons = {
        x.label: bundles.why_left_out(x, axis, CPU) for x in bundles.programs_of(found, axis, CPU)
    }
    assert reasons and {label: why for label, why in reasons.items() if why} == {}


@pytest.mark.parametrize("shape", [(5,), (4, 5), (2, 3, 4, 5)])
@pytest.mark.parametrize("layout", operands.LAYOUTS)
def test_a_layout_keeps_the_shape_and_changes_the_memory(layout, shape):
    spec = operands.Operand(shape, layout=layout).spec(torch.float32, "normal", None)
    x = spec.draw("opt", torch.Generator(), CPU)
    assert x.shape == shape
    assert x.storage_offset() or not x.is_contiguous()


@pytest.mark.parametrize(
    ("layout", "strides"), [("transposed", (1, 2, 6, 24)), ("channels_last", (60, 1, 15, 3))]
)
def test_a_weight_has_its_layout(template, layout, strides):
    found = template(f"def t(): return X(5) * W(2, 3, 4, 5, layout={layout!r})")
    case = bundles.bundle(found, Axis([Setting(torch.float16)]), "case", CPU)
    assert [x.stride() for x in case.build(CPU).parameters()] == [strides]


@pytest.mark.parametrize("field", ["layout='sliced'", "dtype=i8", "values='wide'", "nonzero=True"])
def test_a_field_that_a_weight_cannot_have_is_refused(template, field):
    with pytest.raises(ValueError, match="a buffer takes only"):
        bundles.bundle(template(f"def t(): return X(5) * B(5, {field})"), Axis(), "case", CPU)


def test_new_values_cost_a_call_and_no_compilation(template):
    axis = Axis(values=("normal", "negative", "ties"))
    case = bundles.bundle(template("def t(): return X(99).relu()"), axis, "case", CPU)
    graphs = []
    backend = adapters.DynamoBackend("test", lambda gm, _: graphs.append(gm) or gm)
    assert run_case(case, backend, CPU).outcome is Outcome.PASSED and len(graphs) == 1
    negative, ties = (args[0] for args, _ in case.calls(CPU)[2:4])
    assert negative.max() < 0 and len(ties.unique()) < 20


def test_a_failure_names_each_wrong_program(template):
    found = template("def t(): return each(torch.sin, torch.cos, torch.exp)(X(n))")
    case = bundles.bundle(found, Axis([Setting(size=3)]), "case", CPU)

    def wrong(module, *args):
        return {key: y + ("cos" not in key) for key, y in module(*args).items()}

    message = run_case(case, Stands(wrong), CPU).message
    assert "call 1: output['return torch.sin(X(n)) [float32, n=3]'] is too far" in message
    assert "also wrong: output['return torch.exp(" in message and "torch.cos" not in message


@pytest.mark.parametrize(("exact_casts", "outcome"), [(False, "passed"), (True, "wrong")])
def test_a_cast_may_be_dropped_unless_the_case_says_otherwise(exact_casts, outcome):
    case = Case("case", lambda x: x.half().float().sin(), [Random(64)], exact_casts=exact_casts)
    assert run_case(case, Stands(lambda _, x: x.sin()), CPU).outcome == outcome
    other_formula = Stands(lambda _, x: (x.half().double() - torch.pi / 2).cos().float())
    assert run_case(case, other_formula, CPU).outcome is Outcome.PASSED


GRADIENTS = {
    "passed": lambda model, x: model(x),
    "gradients']['args[0]']": lambda model, x: model(x.detach()),
    "gradients']['bias']": lambda model, x: x @ model.weight.T + model.bias.detach(),
    "nested as": lambda model, x: model(x).detach(),
}


@pytest.mark.parametrize("verdict", GRADIENTS)
def test_gradients_of_inputs_and_weights_are_checked(verdict):
    case = Case("case", Net(lambda: torch.nn.Linear(4, 4)), [Random(3, 4)], training=True)
    result = run_case(case, Stands(GRADIENTS[verdict]), CPU)
    assert verdict in f"{result.outcome.value}: {result.message}"
    assert run_case(case, adapters.load("refcompiler"), CPU).outcome is Outcome.UNSUPPORTED


def test_the_fuzzer_draws_from_every_axis():
    programs = [random_graphs.generate(seed, CPU, [torch.float32]) for seed in range(40)]

    def shapes(call):
        return [x.shape for x in call.values()]

    assert any(step.name == "result" for x in programs for step in x.steps)
    assert any(".copy_(" in step.expression for x in programs for step in x.steps)
    assert any(not y.is_contiguous() for x in programs for y in x.calls[0].values())
    assert any(shapes(x.calls[0]) != shapes(x.calls[-1]) for x in programs)
