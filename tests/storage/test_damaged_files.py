"""Whatever a file holds, its reader returns, or raises a clear error, and runs none of it."""

import copy
import json
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import refcompiler
from refcompiler import RefCompilerError
from refcompiler.options import limits
from refcompiler.storage import container
from refcompiler.testing import scoreboard
from refcompiler.testing.benchmark import runs, tables
from refcompiler.testing.results import expectations, merging, summary

from .. import saved_model

ROOT = Path(__file__).parents[2]
WHOLE, KIND = saved_model.stored(1), "refcompiler module"
HEADER = 8 + int.from_bytes(WHOLE[:8], "little")


def fuzzing(examples):
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    return settings(max_examples=examples, derandomize=True, **quiet)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def load(path):
    return refcompiler.load(path, device="cpu")


def forged(path, change):
    """With checksums that hold."""
    path.write_bytes(WHOLE)
    manifest, blobs = container.read(path, KIND)
    change(manifest)
    container.write(path, KIND, manifest, blobs)
    return path


def first(graph, kind):
    return next(node for node in graph if node["kind"] == kind)


def engine(manifest):
    return first(manifest["body"], "segment")["graph"]


@fuzzing(60)
@given(st.integers(0, len(WHOLE) - 1) | st.integers(0, 16))
def test_a_truncated_file(path, length):
    path.write_bytes(WHOLE[:length])
    with pytest.raises(RefCompilerError, match="it is cut short"):
        load(path)


@fuzzing(300)
@given(st.integers(0, len(WHOLE) - 1) | st.integers(0, HEADER), st.integers(0, 7))
def test_one_flipped_bit(path, position, bit):
    altered = bytearray(WHOLE)
    altered[position] ^= 1 << bit
    path.write_bytes(altered)
    with pytest.raises(RefCompilerError, match=f"cannot load {path}: it "):
        load(path)


FOREIGN = {
    "it is a zip archive": lambda path: torch.save({}, path),
    "a safetensors file, but not a refcompiler module": lambda path: safetensors.torch.save_file(
        {"weight": torch.ones(1)}, path
    ),
    "refcompiler did not write it": lambda path: path.write_text("a letter to a friend"),
    "version 3, and this release reads up to 2": lambda path: path.write_bytes(
        WHOLE.replace(b'"version":"1"', b'"version":"3"')
    ),
}


@pytest.mark.parametrize("message", FOREIGN)
def test_a_foreign_or_newer_file(path, message):
    FOREIGN[message](path)
    with pytest.raises(RefCompilerError, match=message):
        load(path)


def nested(depth, wrap):
    return 2 if depth == 0 else wrap(nested(depth - 1, wrap))


def calling(op):
    return lambda manifest: first(engine(manifest), "call").update(op=op)


FORGERIES = [
    ("is not a known operator", calling("os:system")),
    ("is not a known operator", calling("aten.add.Tensor; print(1)")),
    ("which a stored graph may not", calling("aten.from_file.default")),
    ("which a stored graph may not", calling("aten.warn.default")),
    ("the custom op debugprims", calling("debugprims.load_tensor.default")),
    ("not registered in this process", calling("aten.add.__class__")),
    ("not an argument's name", lambda m: first(engine(m), "call").update(kwargs={"a=1,b": 1})),
    ("a bad name", lambda m: first(m["body"], "segment").update(name="x = print(1)")),
    ("not the name of a size", lambda m: m["guards"].append("__import__('os')")),
    ("which the format does not have", lambda m: m["guards"].append(["sympify", "s1"])),
    ("count of bits", lambda m: m["guards"].append(nested(9, lambda x: ["Pow", x, 99]))),
    ("depth of nesting is 65", lambda m: m["guards"].append(nested(70, lambda x: ["Abs", x]))),
    ("depth of nesting is 65", lambda m: m["inputs"][0].update(fixed=nested(70, lambda x: [x]))),
    ("count of elements", lambda m: first(engine(m), "weight").update(shape=[2**30, 2**30])),
    ("has 48 bytes", lambda m: first(engine(m), "weight").update(shape=[2**30])),
    ("upper bound", lambda m: m["ranges"].update(s1=[1, 2, 2**60])),
    ("count of nodes", lambda m: m["epilogue"].extend([0] * 2 * limits.MAX_NODES)),
]


@pytest.mark.parametrize(("message", "change"), FORGERIES)
def test_a_forged_file(path, message, change):
    with pytest.raises(RefCompilerError, match=message):
        load(forged(path, change))


def test_a_class_that_a_file_names_is_not_imported(path, monkeypatch):
    path.with_name("trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(path.parent)
    change = lambda manifest: manifest["results"].update({"class": "trap.Output"})  # noqa: E731
    with pytest.warns(refcompiler.RefCompilerWarning, match="trap.Output is not imported"):
        load(forged(path, change))


JUNK = st.recursive(
    st.sampled_from([None, True, 0, -1, 3, 2**31, 2**70, 0.5, 1e308, "", "s1", "\ud800", "</p>"]),
    lambda parts: (
        st.lists(parts, max_size=2)
        | st.dictionaries(st.sampled_from(["node", "tuple", "dtype", "id"]), parts, max_size=1)
    ),
    max_leaves=3,
)


def spoil(tree, data):
    """Replace or remove one value, anywhere in a JSON tree."""
    while True:
        key = data.draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(len(tree))))
        if not (tree[key] and isinstance(tree[key], dict | list) and data.draw(st.integers(0, 7))):
            break
        tree = tree[key]
    if data.draw(st.integers(0, 4)):
        tree[key] = data.draw(JUNK)
    else:
        del tree[key]


def reads_or_refuses(read, path):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", refcompiler.RefCompilerWarning)
            content = read(path)
    except RefCompilerError as error:
        assert str(path) in str(error)
        return None
    return content


@fuzzing(150)
@given(st.data())
def test_a_spoilt_manifest(path, data):
    if module := reads_or_refuses(load, forged(path, lambda manifest: spoil(manifest, data))):
        assert "Executor: " in refcompiler.explain(module)


REPORT = {
    "schema": 1,
    "backend": "b",
    "executor": "e",
    "environment": {"torch": "2", "hardware": "x"},
    "tier": "quick",
    "complete": True,
    "shard": "1/2",
    "unobserved": ["segments"],
    "stale": [],
    "backend_options": ["a=1"],
    "date": "2026-01-01T00:00:00+00:00",
    "label": "l",
    "profiles": ["core"],
    "selected_by": {"paths": ["a"], "--training": []},
    "cases": [
        {"id": "a/b", "outcome": "wrong", "message": "m", "error": 1.0, "bound": 0.5}
        | {"kind": "value", "severity": "minor", "stage": "s", "violates": ["1.1"]}
        | {"requirements": ["1.1"], "ops": {"aten.add": ["bool"]}, "dispatched": ["aten.add"]}
    ],
}


@fuzzing(300)
@given(st.data())
def test_a_spoilt_report(path, data):
    spoil(content := copy.deepcopy(REPORT), data)
    path.write_text(json.dumps(content))
    if report := reads_or_refuses(merging.read, path):
        merged = merging.merge([report, report])
        assert list(summary.of_run(merged))
        scoreboard.write(path.with_name("page.html"), [merged])


@fuzzing(200)
@given(st.data())
def test_a_spoilt_benchmark_run(path, data):
    content = json.loads(min((ROOT / "bench" / "baselines").glob("*.json")).read_bytes())
    content["benchmarks"] = content["benchmarks"][:2]
    spoil(content, data)
    path.write_text(json.dumps(content))
    if run := reads_or_refuses(runs.read, path):
        assert set(tables.variants(run.rows)) <= {row.variant for row in run.rows}
        scoreboard.write(path.with_name("page.html"), [], [run])


WORDS = "a/b a/* * wrong Passed skipped [ ] , device=cuda version<2 torch>=x version= # why ( \\"


@fuzzing(400)
@given(
    st.binary(max_size=40)
    | st.lists(st.sampled_from([*WORDS.split(), *" \n\r\t\0\ufeff" * 2])).map(
        lambda words: "".join(words).encode()
    )
)
def test_spoilt_expectations(path, content):
    facts = {"device": "cuda", "executor": "tensorrt", "version": "1.2", "torch": "2.13.0"}
    for start in (b"", b"a/b wrong [", b"\xff\xfe"):
        path.write_bytes(start + content)
        found = reads_or_refuses(lambda path: expectations.read(path, facts), path)
        assert all(expectation.reason for expectation in (found or {}).values())
