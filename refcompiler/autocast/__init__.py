"""Mixed precision: each node runs in a short float unless a rule keeps it in float32."""

from refcompiler.autocast.recorder import record
from refcompiler.autocast.rules import DepthRule, NameRule, NodeFacts, OpRule, RangeRule

__all__ = ["DepthRule", "NameRule", "NodeFacts", "OpRule", "RangeRule", "record"]
