"""The largest magnitude that each node's value reaches."""

from typing import Any

import torch
from torch.fx import Node

from refcompiler.calibration.batches import Data
from refcompiler.calibration.recorder import Recorder
from refcompiler.errors import OptionError, first_line
from refcompiler.ir import graphs
from refcompiler.ir.functional import FunctionalGraph


def peaks(functional: FunctionalGraph, data: Data | None) -> tuple[dict[Node, float], int]:
    """Each node's largest finite magnitude, and the batch count. Without data, weights only."""
    running: dict[Node, torch.Tensor] = {}

    def update(node: Node, value: Any) -> None:
        for tensor in graphs.tensors_in(value):
            if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel():
                # Ignore infinities, as in an attention mask: half precision holds them too.
                peak = tensor.abs().nan_to_num_(0, 0).amax().double()
                running[node] = torch.maximum(running.get(node, peak), peak)

    for node in functional.graph.find_nodes(op="get_attr"):
        update(node, graphs.constant_of(node))
    recorder = Recorder(
        functional.graph, lambda node, value: None if node.op == "get_attr" else update(node, value)
    )
    count = 0
    for count, inputs in enumerate(data() if data else (), start=1):
        try:
            recorder.run(*inputs, *functional.state)
        except Exception as error:
            raise OptionError(
                f"the model failed on calibration batch {count}: {first_line(error)}"
            ) from error
        finally:
            recorder.env.clear()
    return {node: float(peak) for node, peak in running.items()}, count
