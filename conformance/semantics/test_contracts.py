"""Behaviour that takes several steps to check, written in unittest style."""

import importlib.metadata
import subprocess
import sys

import torch
from parameterized import parameterized
from torch import nn

from refcompiler.testing import DECIMALS_OF_AGREEMENT, lower_graph_testing
from refcompiler.testing.contracts import Contract
from refcompiler.testing.outcomes import Wrong

aten = torch.ops.aten


class Registration(Contract):
    area = "registration"
    requirement = "7.3"

    def setUp(self):
        self.require(self.adapter.registered_name, "a torch.compile name")
        self.name = self.adapter.registered_name
        self.x = torch.randn(4, 8, device=self.device)

    def test_is_listed(self):
        self.assertIn(self.name, torch.compiler.list_backends())

    @parameterized.expand([("static", False), ("dynamic", True)])
    def test_by_name(self, _, dynamic):
        layers = [layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.LayerNorm(8))]
        model = nn.Sequential(*layers).to(self.device).eval()
        compiled = torch.compile(model, backend=self.name, dynamic=dynamic)
        self.assert_agrees(compiled, model, self.x)
        self.assert_agrees(compiled, model, self.x[:3])

    def test_as_a_decorator(self):
        def function(x, y):
            return torch.mean(2 * (x - y + x) + y, dim=1)

        decorated = torch.compile(backend=self.name)(function)
        difference = decorated(self.x, self.x + 1) - function(self.x, self.x + 1)
        self.assertAlmostEqual(difference.abs().max().item(), 0, DECIMALS_OF_AGREEMENT)

    def test_needs_no_import(self):
        self.require(self.adapter.distribution, "an entry point")
        if not any(importlib.metadata.distributions(name=self.adapter.distribution)):
            self.skipTest(f"{self.adapter.distribution} is not installed, so has no entry point")
        script = (
            "import torch\n"
            f"f = torch.compile(lambda x: (x * 2 + 1).relu() - x * x, backend={self.name!r})\n"
            f"print(f(torch.tensor([-3.0, 2.0], device={str(self.device)!r})).tolist())"
        )
        run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        self.assertEqual(run.stdout.strip(), "[-9.0, 1.0]", run.stderr)


class Weights(Contract):
    """A backend that freezes weights into what it builds must notice when they change."""

    area = "weights"
    requirement = "7.2"
    tier = "quick"

    def setUp(self):
        self.x = torch.randn(2, 3, 6, 6, device=self.device)
        self.model = self.build()

    def build(self):
        return Convolutional().to(self.device).eval()

    def warmed_up(self, **options):
        compiled = self.compile(self.model, self.x, **options)
        for _ in range(3):
            self.assert_agrees(compiled, self.model, self.x)
        return compiled

    def test_second_instance(self):
        first, other = self.warmed_up(), self.build()
        self.assert_agrees(self.compile(other, self.x), other, self.x)
        self.assert_agrees(first, self.model, self.x)

    @parameterized.expand(
        [
            ("load_state_dict", lambda model, new: model.load_state_dict(new.state_dict())),
            (
                "assigned_state",
                lambda model, new: model.load_state_dict(new.state_dict(), assign=True),
            ),
            ("in_place", lambda model, new: model.conv.weight.mul_(-2)),
            ("through_a_view", lambda model, new: model.conv.weight[0].zero_()),
            ("buffer_in_place", lambda model, new: model.norm.running_mean.add_(1)),
            ("new_parameter", lambda model, new: setattr(model.conv, "bias", new.conv.bias)),
            ("new_data", lambda model, new: setattr(model.conv.bias, "data", new.conv.bias.data)),
        ]
    )
    def test_changed_by(self, _, change):
        compiled = self.warmed_up()
        change(self.model, self.build())
        self.assert_agrees(compiled, self.model, self.x)


class ChangingWeights(Contract):
    area = "weights"
    requirement = "7.2"
    setUp, build, warmed_up = Weights.setUp, Weights.build, Weights.warmed_up

    def test_changed_before_every_call(self):
        compiled = self.compile(self.model, self.x)
        for _ in range(7):
            self.model.conv.weight.add_(0.1)
            self.assert_agrees(compiled, self.model, self.x)

    def test_instances_come_and_go(self):
        for _ in range(5):
            model = self.build()
            self.assert_agrees(self.compile(model, self.x), model, self.x)
            del model

    def test_running_statistics_updated_in_eager(self):
        compiled = self.warmed_up()
        self.model.train()(self.x + 5)
        self.assert_agrees(compiled, self.model.eval(), self.x)

    def test_fused_optimizer_step(self):
        compiled = self.warmed_up()
        for parameter in self.model.parameters():
            parameter.grad = torch.ones_like(parameter)
        torch.optim.SGD(self.model.parameters(), lr=0.5, fused=True).step()
        self.assert_agrees(compiled, self.model, self.x)

    def test_written_through_data(self):
        """As when an adapter such as LoRA is merged or swapped."""
        compiled = self.warmed_up()
        self.model.conv.weight.data += 0.5
        self.assert_agrees(compiled, self.model, self.x)

    def test_running_statistics_updated_by_a_function(self):
        compiled, norm = self.warmed_up(), self.model.norm
        batch = self.model.conv(self.x) + 5
        nn.functional.batch_norm(batch, norm.running_mean, norm.running_var, training=True)
        self.assert_agrees(compiled, self.model, self.x)

    def test_written_through_data_when_not_frozen(self):
        compiled = self.warmed_up(freeze_weights=False)
        self.model.conv.weight.data.mul_(-2)
        self.assert_agrees(compiled, self.model, self.x)

    def test_export_keeps_the_weights_it_was_given(self):
        excluded = {"torch.ops.aten.batch_norm.default"}
        compiled = self.compile(self.model, self.x, door="export", torch_executed_ops=excluded)
        before = compiled(self.x)
        for tensor in self.model.state_dict().values():
            tensor.add_(1)
        self.assertTrue(torch.equal(compiled(self.x), before))


class Calls(Contract):
    """One compiled function, called in ways that a cache or a reused buffer gets wrong."""

    def setUp(self):
        self.x = torch.randn(4, 8, device=self.device)
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(self.device).eval()


class EarlierOutputs(Calls):
    area = "calls"
    requirement = "3.3"

    def test_earlier_outputs_survive(self):
        compiled = self.compile(self.model, self.x)
        outputs = [(y := compiled(self.x + step), y.clone()) for step in range(12)]
        for step, (output, as_it_was) in enumerate(outputs, start=1):
            if not torch.equal(output, as_it_was):
                raise Wrong(f"output {step} was overwritten", kind="alias", violates=["3.3"])


class NewValues(Calls):
    area = "calls"
    requirement = "7.2"

    def test_one_tensor_with_new_values(self):
        compiled = self.compile(self.model, self.x)
        for _ in range(4):
            self.assert_agrees(compiled, self.model, self.x.normal_())

    def test_one_element_changed(self):
        compiled = self.compile(self.model, self.x)
        for place in ((0, 0), (2, 3), (3, 7)):
            self.x[place] += 1
            self.assert_agrees(compiled, self.model, self.x.clone())

    def test_default_dtype_changes(self):
        """It is no argument, so a cache of compiled graphs can forget it."""
        self._follows_default_dtype(MakesFloats())

    def test_default_dtype_of_factories(self):
        self._follows_default_dtype(CallsFactories())

    def _follows_default_dtype(self, model):
        counts = torch.arange(8, device=self.device)
        self.require(torch.float16 in (self.adapter.dtypes or [torch.float16]), "float16")
        self.addCleanup(torch.set_default_dtype, torch.get_default_dtype())
        compiled = self.compile(model, counts)
        for dtype in (torch.float32, torch.float16, torch.float32):
            torch.set_default_dtype(dtype)
            self.assert_agrees(compiled, model, counts)

    def test_many_calls(self):
        compiled = self.compile(self.model, self.x)
        for _ in range(130):
            self.assert_agrees(compiled, self.model, torch.randn_like(self.x))

    def test_each_call_draws_anew(self):
        x = torch.ones(100, 100, device=self.device)
        compiled = self.compile(Draws(), x)
        first, second = ([y.clone() for y in compiled(x)] for _ in range(2))
        self.assertFalse(any(map(torch.equal, first, second)), "two calls drew the same numbers")
        for draws, mean, deviation in zip(first, (0.5, 0, 1), (12**-0.5, 1, 0.5), strict=True):
            # Six standard errors, for 10,000 draws.
            self.assertAlmostEqual(draws.mean().item(), mean, delta=deviation * 0.06)
            self.assertAlmostEqual(draws.std().item(), deviation, delta=deviation * 0.06)


class SharedMemory(Calls):
    area = "calls"
    requirement = "3.2"

    def test_one_tensor_as_two_arguments(self):
        model = WritesThenReads()
        compiled = self.compile(model, self.x, self.x.clone())
        self.assert_agrees(compiled, model, self.x, self.x.clone())
        self.assert_agrees(compiled, model, self.x, self.x)

    def test_overlapping_arguments(self):
        model, args = WritesThenReads(), (self.x[:3], self.x[1:])
        self.assert_agrees(self.compile(model, *args), model, *args)

    @parameterized.expand(
        [
            ("row", lambda x: (x, x[2])),
            ("transposed", lambda x: (x[:, :4], x[:, :4].T)),
            ("interleaved", lambda x: (x[::2], x[1::2])),
            ("second_comes_first", lambda x: (x[1:], x[:3])),
        ]
    )
    def test_arguments_share_memory(self, _, views):
        model, args = WritesThenReads(), views(self.x)
        self.assert_agrees(self.compile(model, *args), model, *args)


class MakesFloats(nn.Module):
    def forward(self, counts):
        return counts / 4, torch.ones(8, device=counts.device) + counts


class CallsFactories(nn.Module):
    def forward(self, counts):
        on = {"device": counts.device}
        made = torch.full((8,), 0.5, **on), torch.arange(8.0, **on), torch.linspace(0, 7, 8, **on)
        made += torch.tensor([0.5], **on), torch.eye(8, **on), torch.where(counts > 3, 0.5, 2.0)
        drawn = torch.rand(8, **on), torch.randn(8, **on).abs()
        return [x + counts for x in made], [x * 0 for x in drawn], counts * 0.5, counts.sqrt()


class WritesThenReads(nn.Module):
    def forward(self, x, y):
        x.mul_(2)
        return y + 1


class Draws(nn.Module):
    def forward(self, x):
        return torch.rand_like(x), torch.randn_like(x), nn.functional.dropout(x, 0.2)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, x):
        return self.norm(self.conv(x)).relu()


class Lowering(Contract):
    """What refcompiler's own passes leave in a graph."""

    area = "lowering"
    requirement = "6.1"

    def setUp(self):
        if self.adapter.name != "refcompiler":  # no other backend can claim it
            self.skipTest(f"{self.adapter.name} does not claim lower_graph_testing")

    @parameterized.expand(
        [
            (
                "in_place",
                lambda x: (x * 2).add_(x).relu_(),
                {aten.add.Tensor, aten.relu.default},
                {aten.add_.Tensor, aten.relu_.default},
            ),
            (
                "decomposed",
                lambda x: nn.functional.silu(x),
                {aten.sigmoid.default},
                {aten.silu.default},
            ),
            (
                "idle_ops",
                lambda x: nn.functional.dropout(x.detach(), training=False) + 1,
                {aten.add.Tensor},
                {aten.dropout.default, aten.detach.default},
            ),
            ("dead_code", lambda x: (x.sin(), x.cos())[1], {aten.cos.default}, {aten.sin.default}),
            (
                "constants",
                lambda x: x + torch.ones(8, device=x.device).exp(),
                {aten.add.Tensor},
                {aten.ones.default, aten.exp.default},
            ),
        ]
    )
    def test_pass(self, _, function, expected, unexpected):
        inputs = [torch.randn(4, 8, device=self.device)]
        found = lower_graph_testing(
            function, inputs, expected_ops=expected, unexpected_ops=unexpected
        )
        self.assertEqual(found, (set(), set()))

    def test_batch_norm_folds(self):
        norms = {aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default}
        found = lower_graph_testing(
            Convolutional().to(self.device).eval(),
            [torch.randn(2, 3, 6, 6, device=self.device)],
            expected_ops={aten.convolution.default},
            unexpected_ops=norms,
        )
        self.assertEqual(found, (set(), set()))

    @parameterized.expand(
        [
            (
                "int32",
                lambda x, y: torch.mean(2 * ((x - y) - 3 * x + y).to(torch.float32), -1),
                torch.int32,
                2,
            ),
            ("int64", lambda x, y: torch.abs(x + y), torch.int64, 1),
        ]
    )
    def test_add_is_in_no_segment(self, _, function, dtype, segments):
        seen, unseen, graphs = lower_graph_testing(
            torch.fx.symbolic_trace(function),
            [torch.randint(-40, 40, (16, 7, 5), dtype=dtype, device=self.device) for _ in range(2)],
            unexpected_ops={aten.add.Tensor},
            min_block_size=1,
            torch_executed_ops={"torch.ops.aten.add.Tensor"},
            testing_partitioning=True,
        )
        self.assertEqual((seen, unseen, len(graphs)), (set(), set(), 1))
        names = [name for name, _ in graphs[0].named_children()]
        self.assertEqual(names, [f"_run_on_acc_{index}" for index in range(segments)])
