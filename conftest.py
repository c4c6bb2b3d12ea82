"""Loads the plugin that gives `conformance/` and `bench/` their options."""

pytest_plugins = ["refcompiler.testing.plugin"]
