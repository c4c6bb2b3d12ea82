"""A compiled module takes the model's place: its arguments, attributes and state dict."""

import copy
import dataclasses
import types

import pytest
import torch
from torch import nn

import refcompiler
from refcompiler import Input, RefCompilerWarning
from refcompiler.errors import InputError, OptionError
from tests.models import assert_close_at_tf32

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def reloaded(compiled, folder):
    refcompiler.save(compiled, folder / "model.rcm")
    return refcompiler.load(folder / "model.rcm")


@dataclasses.dataclass(frozen=True, slots=True)
class Scale:
    _factor: float

    def of(self, x):
        return x * self._factor


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    scale: Scale
    bias: torch.Tensor | None = None
    keep: int = 2

    def __post_init__(self):
        self.keep += 1


class TakesBatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 6, device=DEVICE)
        self.eval()

    def forward(self, batch):
        assert isinstance(batch, Batch)
        assert batch.bias is None
        return batch.scale.of(self.linear(batch.values))[:, : batch.keep]


def test_a_plain_dataclass_is_an_argument(tmp_path):
    ranged = Input(min_shape=(1, 4), opt_shape=(2, 4), max_shape=(5, 4))
    model, batch = TakesBatch(), Batch(torch.randn(5, 4, device=DEVICE), Scale(0.5))
    compiled = refcompiler.compile(model, inputs=[Batch(ranged, Scale(0.5))], min_block_size=1)
    for module in (compiled, reloaded(compiled, tmp_path)):
        assert_close_at_tf32(module(batch), model(batch))
        assert_close_at_tf32(refcompiler.refit(module, new := TakesBatch())(batch), new(batch))
        assert_close_at_tf32(refcompiler.refit(module, model.state_dict())(batch), model(batch))
        with pytest.raises(InputError, match=r"'batch.keep' is 5, but was fixed at 3"):
            module(dataclasses.replace(batch, keep=4))
    assert Batch not in torch.utils._pytree.SUPPORTED_NODES


class Optional(nn.Module):
    config, dtype = types.SimpleNamespace(width=4, block={"kinds": ["a"]}), torch.float32

    def forward(self, x, bias=None, scale=2.0, mode="sum"):
        return x * scale if bias is None else x * scale + bias


def test_a_call_may_spell_out_or_omit_a_default(tmp_path):
    x = torch.randn(3, device=DEVICE)
    compiled = refcompiler.compile(Optional(), inputs=[x], kwarg_inputs={"scale": 2.0})
    for module in (compiled, reloaded(compiled, tmp_path)):
        assert torch.equal(module(x, bias=None, mode="sum"), x * 2)
        with pytest.raises(InputError, match="'bias' is a tensor, but was fixed at None"):
            module(x, bias=x)
        with pytest.raises(InputError, match="the keywords other"):
            module(x, other=None)
    tripled = refcompiler.compile(Optional(), inputs=[x], kwarg_inputs={"scale": 3.0})
    with pytest.raises(InputError, match=r"'scale' is 2\.0, but was fixed at 3\.0"):
        tripled(x)


def test_config_dtype_and_device_are_passed_on(tmp_path):
    x = torch.randn(3, device=DEVICE)
    compiled = refcompiler.compile(Optional(), inputs=[x])
    assert compiled.config is Optional.config
    refitted = refcompiler.refit(copy.deepcopy(compiled), Optional())
    for module in (refitted, reloaded(reloaded(compiled, tmp_path), tmp_path)):
        assert (module.config.width, module.config.block["kinds"]) == (4, ["a"])
        assert (module.dtype, module.device) == (torch.float32, x.device)
    compiled.config = {"sizes": {1, 2}}
    with pytest.warns(RefCompilerWarning, match="config is not saved"):
        assert not hasattr(reloaded(compiled, tmp_path), "config")


def test_extra_files_are_kept_as_text_or_bytes(tmp_path):
    compiled = refcompiler.compile(Optional(), inputs=[torch.randn(3, device=DEVICE)])
    files, found = {"labels.txt": "猫\n", "../raw": b"\x00\xff", "empty": b""}, {}
    refcompiler.save(compiled, file_path=tmp_path / "model.rcm", extra_files=files)
    refcompiler.load(file_path=tmp_path / "model.rcm", extra_files=found)
    assert found == files
    with pytest.raises(OptionError, match="text or bytes"):
        refcompiler.save(compiled, tmp_path / "model.rcm", extra_files={"a": 1})
    with pytest.raises(OptionError, match="give only one"):
        refcompiler.save(compiled, tmp_path / "a", file_path=tmp_path / "b")


class Assorted(nn.Module):
    """Has folded, tied, unused and unsaved weights, and an autocast block."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU())
        self.first, self.second, self.unused = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(1, 1)
        self.second.weight = self.first.weight
        self.register_buffer("ramp", torch.arange(3.0), persistent=False)
        self.stem[1].running_mean.normal_()
        self.to(DEVICE).eval()

    def forward(self, x):
        x = self.first(self.stem(x) + self.ramp) * torch.tensor([1, 2, 3], device=x.device)
        with torch.autocast(DEVICE, torch.bfloat16):
            return x, self.second(x)


@pytest.mark.parametrize("options", [{}, {"torch_executed_modules": ["first"]}])
def test_refit_takes_a_state_dict(options, tmp_path):
    x = torch.randn(2, 4, 3, device=DEVICE)
    compiled = refcompiler.compile(Assorted(), inputs=[x], min_block_size=1, **options)
    report = refcompiler.explain(compiled)
    for module in (reloaded(compiled, tmp_path), compiled):
        new = Assorted()
        refcompiler.refit(module, {name: x.cpu().double() for name, x in new.state_dict().items()})
        fresh = refcompiler.compile(new, inputs=[x], min_block_size=1, **options)
        torch.testing.assert_close(module(x), fresh(x))
        assert_close_at_tf32(module(x)[0], new(x)[0])
        assert refcompiler.explain(module) == report


def test_a_state_dict_that_does_not_fit_changes_nothing():
    model, x = Assorted(), torch.randn(2, 4, 3, device=DEVICE)
    compiled, good = refcompiler.compile(model, inputs=[x]), Assorted().state_dict()
    for state, problem in (
        ({f"module.{name}": x for name, x in good.items()}, r"lacks 'stem.0.weight' and \d+ more"),
        ({**good, "first.lora_A": x}, "unknown key 'first.lora_A'"),
        ({**good, "first.bias": x}, r"'first.bias' has shape \[2, 4, 3\], not \[3\]"),
    ):
        with pytest.raises(OptionError, match=problem):
            refcompiler.refit(compiled, state)
    assert_close_at_tf32(compiled(x)[0], model(x)[0])


@torch.library.custom_op("standing_in::table", mutates_args=())
def table(x: torch.Tensor) -> torch.Tensor:
    return x * 3


table.register_fake(torch.empty_like)


def test_a_custom_op_that_lowering_removed_need_not_be_trusted(tmp_path):
    class Unread(nn.Linear):
        def forward(self, x):
            return [super().forward(x), table(x)][0]

    model, x = Unread(3, 3, device=DEVICE), torch.randn(2, 3, device=DEVICE)
    loaded = reloaded(refcompiler.compile(model, inputs=[x], min_block_size=1), tmp_path)
    assert_close_at_tf32(loaded(x), model(x))
    with pytest.raises(OptionError, match="not in trusted_ops"):
        refcompiler.refit(loaded, model.state_dict())
