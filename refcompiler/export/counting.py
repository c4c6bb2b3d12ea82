"""Counts a model's ops by running it, which is many times faster than tracing it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from refcompiler.errors import LimitError
from refcompiler.export.attributes import Snapshot
from refcompiler.options import limits


def check_op_count(module: nn.Module, args: Any, kwargs: Any) -> None:
    """Raise `LimitError` if tracing would. Any other failure is left for tracing to report."""
    outer_state = Snapshot(self=module)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            module, args, kwargs = copy.deepcopy((module, args, kwargs))
            with _Counter():
                module(*args, **kwargs)
    except Exception as error:
        if isinstance(error, LimitError):
            raise
    finally:
        outer_state.restore()


class _Counter(TorchFunctionMode):
    count = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count += torch.is_tensor(result)
        limits.check(self.count, limits.MAX_NODES, "the graph's count of nodes")
        return result
