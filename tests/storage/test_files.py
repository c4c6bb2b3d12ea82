"""Atomic writes, which saved modules, the engine cache and reports share."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from refcompiler import files
from refcompiler.storage import cache

fcntl = pytest.importorskip("fcntl")


def test_a_write_in_progress_survives_other_writes_and_eviction(tmp_path):
    with files.replacing(tmp_path / "slow") as partial:
        partial.write_bytes(b"last")
        for name in ("slow", "other"):
            files.replace_file(tmp_path / name, b"first")
        cache._evict(tmp_path, 0)
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == {"slow": b"last"}


def test_only_what_dead_writers_left_is_removed(tmp_path):
    own = [".refcompiler-notes.lock", ".tmpAb12Cd"]
    early, late = (f".refcompiler-{digit * 32}" for digit in "ab")
    (tmp_path / late).mkdir()
    for name in (*own, f"{early}.lock", f"{late}.lock", f"{late}/partial"):
        (tmp_path / name).touch()
    files.replace_file(tmp_path / "report", b"")
    assert sorted(os.listdir(tmp_path)) == [*own, "report"]


def test_a_writer_starts_again_if_its_lock_file_is_removed_before_it_is_locked(
    tmp_path, monkeypatch
):
    def late(*arguments):
        monkeypatch.undo()
        files.replace_file(tmp_path / "other", b"")
        fcntl.flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", late)
    with files.replacing(tmp_path / "slow") as partial:
        assert partial.parent.with_suffix(".lock").exists()
    assert sorted(os.listdir(tmp_path)) == ["other", "slow"]


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with files.replacing(tmp_path / "slow"):
        files.replace_file(tmp_path / "other", b"")
    assert sorted(os.listdir(tmp_path)) == ["other", "slow"]


def test_many_writers_of_one_file(tmp_path):
    contents = [bytes([number]) * 1000 for number in range(64)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(files.replace_file, [tmp_path / "file"] * 64, contents))
    assert os.listdir(tmp_path) == ["file"]
    assert (tmp_path / "file").read_bytes() in contents
