"""Makes a broken backend, and notes the case that catches it."""

from torch.overrides import TorchFunctionMode

CAUGHT_BY = {}  # each backend's name, and a case of the standard tier that catches it


def broken(case_id):
    def register(backend):
        CAUGHT_BY[backend.__name__] = case_id
        return backend

    return register


def replacing(names, case_id):
    """Decorates `fault(op, *args, **kwargs)`, which stands in for the named torch functions."""

    def decorate(fault):
        class Mode(TorchFunctionMode):
            def __torch_function__(self, op, types, args=(), kwargs=None):
                if op.__name__.strip("_") in names.split():
                    return fault(op, *args, **kwargs or {})
                return op(*args, **kwargs or {})

        def backend(gm, example_inputs):
            def run(*args):
                with Mode():
                    return gm(*args)

            return run

        backend.__name__ = fault.__name__
        return broken(case_id)(backend)

    return decorate
