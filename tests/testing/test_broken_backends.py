"""The standard tier catches every broken backend, and accuses no right one."""

import functools
import sys

import pytest
import torch
import torch.nn.functional as F

from refcompiler.testing import adapters
from refcompiler.testing.cases import Case, Random
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.runner import catalog
from refcompiler.testing.worker import run_job
from tools import argument_mutants, mutation_score

from ..broken_backends import CAUGHT_BY

# These give no wrong value: they, or the code that follows them, fail.
RAISE = {"outputs_made_contiguous", "one_compilation_for_each_shape", "backward_cannot_be_compiled"}


@functools.cache
def standard_tier():
    entries = catalog.entries_in(catalog.suite_folder())
    return {entry.id: entry for entry in entries if entry.tier != "full"}


def run(backend, case_id):
    return run_job(standard_tier()[case_id].job, adapters.load(backend), torch.device("cpu"))


@pytest.mark.parametrize("name", CAUGHT_BY)
def test_a_broken_backend_is_caught(name):
    result = run(f"tests.broken_backends:{name}", CAUGHT_BY[name])
    assert result.outcome is (Outcome.ERROR if name in RAISE else Outcome.WRONG), result.message


@pytest.mark.parametrize("case_id", ["segments/fast/chain", "operators/add/float32"])
def test_a_true_account_of_segments_passes(case_id):
    assert run("tests.broken_backends:Partitioning", case_id).outcome is Outcome.PASSED


def test_the_mutation_score_counts_a_catch_and_a_survivor(monkeypatch, capsys, tmp_path):
    """The mutant that only gets gradients wrong survives, since these cases compute none."""
    entries = [standard_tier()[f"operators/{op}/float32"] for op in ("sub", "add-alpha")]
    monkeypatch.setattr(catalog, "entries_in", lambda folder: entries)
    monkeypatch.setattr(mutation_score, "CACHE_FOLDER", tmp_path)
    chosen = ["--only", "ignored_alpha", "relu_has_a_slope_at_zero"]
    assert mutation_score.main(mutation_score.parse(["tests.broken_backends", *chosen])) == 1
    assert capsys.readouterr().out.splitlines() == [
        "ignored_alpha: caught by operators/add-alpha/float32",
        "relu_has_a_slope_at_zero: SURVIVED 0 cases",
        "The standard tier caught 1 of 2: 50%",
    ]


def test_a_case_that_the_control_gets_wrong_catches_nothing(monkeypatch, capsys, tmp_path):
    entries = [standard_tier()["operators/add-alpha/float32"]]
    monkeypatch.setattr(catalog, "entries_in", lambda folder: entries)
    monkeypatch.setattr(mutation_score, "CACHE_FOLDER", tmp_path)
    chosen = ["--only", "ignored_alpha", "--control", "tests.broken_backends:ignored_alpha"]
    assert mutation_score.main(mutation_score.parse(["tests.broken_backends", *chosen])) == 1
    assert "ignored_alpha: SURVIVED 1 cases" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_an_argument_survives_unless_a_case_shows_it():
    x, positive = Random(8), Random(8, within=(1, 2))

    def survivors(function, argument):
        return argument_mutants.survivors([Case("case", function, [argument])])[0]

    slope = ["F.leaky_relu(negative_slope)", "aten.leaky_relu(negative_slope)"]
    assert survivors(lambda x: F.leaky_relu(x, 0.5), x) == ["F.leaky_relu(inplace)"]
    assert survivors(lambda x: F.leaky_relu(x, 0.5), positive) == ["F.leaky_relu(inplace)", *slope]


def test_the_mutation_score_says_when_a_limit_cut_a_mutant_short(monkeypatch, capsys, tmp_path):
    entries = [standard_tier()[f"operators/{op}/float32"] for op in ("add", "add-alpha")]
    monkeypatch.setattr(mutation_score, "candidates", lambda *_: entries)
    monkeypatch.setattr(catalog, "entries_in", lambda folder: entries)
    monkeypatch.setattr(mutation_score, "CACHE_FOLDER", tmp_path)
    chosen = ["tests.broken_backends", "--only", "ignored_alpha", "--limit", "0"]
    assert mutation_score.main(mutation_score.parse(chosen)) == 1
    assert "ignored_alpha: SURVIVED 1 of 2 cases" in capsys.readouterr().out
