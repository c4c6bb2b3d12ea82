"""Mixed precision: each node runs in half precision unless a rule keeps it in float32."""

from refcompiler.autocast.rules import DepthRule, NameRule, NodeFacts, OpRule, RangeRule
from refcompiler.calibration.recorder import record

__all__ = ["DepthRule", "NameRule", "NodeFacts", "OpRule", "RangeRule", "record"]
