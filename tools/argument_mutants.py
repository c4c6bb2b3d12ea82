"""Finds the optional arguments that a backend could ignore, and still pass the standard tier.

    python -m tools.argument_mutants

For every optional argument of every op that the tier calls, it makes the mutant that always uses
the default, and runs it under the oracle on the cases that pass another value. The ops are ATen's,
before and after composite ones are decomposed, and the Python functions of `torch.nn.functional`
and `torch.functional`. It prints the survivors, and exits with 1 if there are any.
"""

import collections
import contextlib
import fnmatch
import functools
import importlib
import inspect
import multiprocessing
import os
import sys
import unittest
import warnings

import torch
from torch.overrides import TorchFunctionMode

from refcompiler import torch_compat
from refcompiler.testing import adapters
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.runner import catalog, execution
from refcompiler.torch_compat import OpOverload, TorchDispatchMode

from .mutation_score import CPU, SUITE, case_of

# Patterns of `op(argument)`, under why the argument cannot affect what the suite compares.
NO_EFFECT = {
    "it says where or how a result is stored, and not what it is": """
        *(device) *(layout) *(pin_memory) *(non_blocking) *(memory_format) *(out)
    """,
    "it picks an implementation, or is a hint that the other arguments already imply": """
        *(cudnn_enable) *(cudnn_enabled) *(implicit) *(driver) *cdist(compute_mode)
        aten._trilinear(unroll_dim) aten.isin(assume_unique) aten.repeat_interleave(output_size)
        aten.einsum(path) F.*_with_indices(return_indices)
        F.multi_head_attention_forward(is_causal) aten._scaled_mm(use_fast_accum)
    """,
    "it concerns gradients or warnings": """
        *(sparse) *(sparse_grad) *(scale_grad_by_freq) *.embedding(padding_idx) *(_stacklevel)
    """,
    "the default gives one of the results that the other value allows": """
        aten.topk(sorted) *(generator) aten._linalg_svd(compute_uv) aten._linalg_svd(full_matrices)
        aten._unique2(sorted) aten.unique_dim(sorted)
    """,
    "the op is internal, and none of its callers passes another value": """
        aten._safe_softmax(dtype) aten._scaled_dot_product_attention_math(dropout_mask)
        aten._scaled_dot_product_flash_attention_for_cpu(dropout_p) aten.as_strided_(storage_offset)
    """,
    "the CPU's kernel returns these unasked; `arguments/unique-rows` asks for both": """
        aten.unique_dim(return_inverse) aten.unique_dim(return_counts)
    """,
    "PyTorch itself drops it whenever the call is traced": "F.l1_loss(weight)",
    "an in-place op cannot change its operand's dtype": "aten.cumsum_(dtype) aten.cumprod_(dtype)",
    "it only makes eager raise for a bad matrix, and then there is no result to compare": """
        aten.*linalg_*_ex(check_errors)
    """,
}


def is_exempt(name):
    patterns = " ".join(NO_EFFECT.values()).split()
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


@functools.cache
def parameters(op):
    """An op's name, its parameters' names, and the defaults of the optional ones."""
    if isinstance(op, OpOverload):
        declared = torch_compat.schema(op).arguments if op.namespace == "aten" else []
        defaults = {p.name: p.default_value for p in declared if p.has_default_value()}
        return str(op.overloadpacket), [p.name for p in declared], defaults
    if inspect.isfunction(op) and op.__module__ in ("torch.nn.functional", "torch.functional"):
        declared = inspect.signature(op).parameters.values()
        defaults = {p.name: p.default for p in declared if p.default is not p.empty}
        prefix = "F" if op.__module__ == "torch.nn.functional" else "torch"
        return f"{prefix}.{op.__name__}", [p.name for p in declared], defaults
    return "", [], {}


class Interceptor:
    """Notes each optional argument in use, and resets the one called `target` to its default."""

    def __init__(self, target=None):
        self.target, self.optional, self.given = target, set(), set()

    def arguments(self, op, args, kwargs):
        name, names, defaults = parameters(op)
        args, kwargs = list(args), dict(kwargs or {})
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        for parameter, default in defaults.items():
            key = f"{name}({parameter})"
            self.optional.add(key)
            value = given.get(parameter, default)
            if not torch.is_tensor(value) and repr(value) == repr(default):
                continue
            self.given.add(key)
            if key == self.target and parameter in kwargs:
                kwargs[parameter] = default
            elif key == self.target:
                args[names.index(parameter)] = default
        return args, kwargs

    def wrap(self, model):
        outer = self

        class Functions(TorchFunctionMode):
            def __torch_function__(self, op, types, args=(), kwargs=None):
                args, kwargs = outer.arguments(op, args, kwargs)
                return op(*args, **kwargs)

        class Ops(TorchDispatchMode):
            supports_higher_order_operators = True

            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                args, kwargs = outer.arguments(op, args, kwargs)
                if isinstance(op, OpOverload) and torch_compat.has_kernel(op, _COMPOSITE):
                    with self:  # to see its parts too
                        return op._op_dk(_COMPOSITE_KEY, *args, **kwargs)
                return op(*args, **kwargs)

        def run(*args, **kwargs):
            # Without autograd's dispatch keys, a composite op reaches the mode whole.
            with torch._C._AutoDispatchBelowAutograd(), Functions(), Ops():
                return model(*args, **kwargs)

        return run


_CAUGHT = 3  # an exit code that an exception does not give
_COMPOSITE = "CompositeImplicitAutograd"
_COMPOSITE_KEY = getattr(torch._C.DispatchKey, _COMPOSITE)


class Mutant(adapters.Adapter):
    name = "mutant"

    def __init__(self, target):
        self.target = target

    def compile(self, request):
        return adapters.Compiled(Interceptor(self.target).wrap(request.module))


def is_caught(key, cases):
    """In a process of its own, since a kernel may crash on the default. That counts as caught."""

    def outcome(case, target):
        return execution.run_case(case, Mutant(target), CPU).outcome

    def trial():
        # A case that fails even with no argument changed would prove nothing.
        failing = (case for case in cases if outcome(case, key).is_fault)
        os._exit(_CAUGHT * any(outcome(case, None) is Outcome.PASSED for case in failing))

    process = multiprocessing.get_context("fork").Process(target=trial)
    process.start()
    process.join()
    return process.exitcode == _CAUGHT or process.exitcode < 0


def survivors(cases):
    """The arguments whose mutant no case catches, and how many arguments there are in all."""
    optional, users = set(), collections.defaultdict(list)
    for case in cases:
        seen, [(args, kwargs)] = Interceptor(), case.calls(CPU, count=1)
        with torch.no_grad(), contextlib.suppress(unittest.SkipTest):  # a model may need a GPU
            seen.wrap(case.build(CPU))(*args, **kwargs)
        optional |= seen.optional
        for key in seen.given:
            users[key].append(case)

    wanted = sorted(key for key in optional if not is_exempt(key))
    for found in users.values():  # the smallest first, since they run fastest
        found.sort(key=lambda case: len(case.leaves))
    return [key for key in wanted if not is_caught(key, users[key])], len(wanted)


def can_import(package):
    try:
        importlib.import_module(package)
    except Exception:  # a package built for another torch version can raise anything
        return False
    return True


def standard_tier():
    entries = [x for x in catalog.entries_in(SUITE) if x.tier != "full" and not x.training]
    # A case with options runs only on the backends that have them.
    cases = [case for case in map(case_of, entries) if case and not case.options]
    return [case for case in cases if all(map(can_import, case.needs))]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    found, count = survivors(standard_tier())
    print(*found, f"{len(found)} of {count} optional arguments survive.", sep="\n")
    sys.exit(bool(found))
