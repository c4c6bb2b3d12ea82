"""The decompositions that we use beyond PyTorch's Core ATen table, one module per family.

Each is plain PyTorch, traced on example values. It returns `NotImplemented` to leave an op alone.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
