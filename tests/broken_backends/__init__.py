"""Eager, with one subtle fault each. All but those in `placements` are plain callables.

Try one with `pytest conformance/ --backend tests.broken_backends:ignored_alpha`.
"""

from .calls import *  # noqa: F403
from .decoding import *  # noqa: F403
from .making import CAUGHT_BY as CAUGHT_BY
from .ops import *  # noqa: F403
from .placements import *  # noqa: F403
from .quantization import *  # noqa: F403
from .rewrites import *  # noqa: F403

MUTANTS = {name: globals()[name] for name in CAUGHT_BY}  # for tools/mutation_score.py
