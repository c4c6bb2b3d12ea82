"""Runs a TensorRT network on the CPU, to check conversion on a machine without a GPU."""

from refcompiler.runtime.simulator.interpreter import Simulator

__all__ = ["Simulator"]
