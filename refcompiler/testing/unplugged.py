"""Fails a pytest run that meets cases without the plugin, where they would be left out unseen."""

from typing import NoReturn

import pytest


def fail() -> NoReturn:
    pytest.fail(
        "these cases need refcompiler's plugin: give pytest `-p refcompiler.testing.plugin`, or "
        "run `refcompiler conformance`",
        pytrace=False,
    )


class NeedsPlugin:
    """pytest takes an instance for a test function, unless the plugin has claimed it first."""

    def __init__(self) -> None:
        self.__dict__.update(__test__=True, __wrapped__=fail, __name__=type(self).__name__)

    def __call__(self) -> NoReturn:
        fail()
