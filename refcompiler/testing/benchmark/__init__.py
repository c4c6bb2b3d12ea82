"""The harness behind `bench/`."""
