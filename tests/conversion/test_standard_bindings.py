"""Every name of TensorRT that our source uses exists in the standard library's bindings.

The library needs a GPU, but its bindings import against empty stubs. tox installs each version in
a subfolder of $TENSORRT_BINDINGS.
"""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import refcompiler

PACKAGE = Path(refcompiler.__file__).parent
# Neither the simulator nor the runtime cache ever meets the standard library.
SOURCES = [
    *(PACKAGE / "conversion").rglob("*.py"),
    *(path for path in (PACKAGE / "runtime").glob("*.py") if path.stem != "runtime_cache"),
]
# Code for the standard library alone uses these variables, so no other test runs it.
CLASSES_OF = {"config": ["IBuilderConfig"], "runtime": ["Runtime"]}
NOT_NEEDED = {
    "IStreamWriter",  # used only if the builder can write to a stream
    "ReduceOperation.NONE",  # our "NONE" is `MatrixOperation`'s
}
LIST_MEMBERS = """
import json, sys
trt = __import__(sys.argv[1])
print(json.dumps({name: dir(getattr(trt, name)) for name in dir(trt)}))
"""


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def members(package, **environment):
    """The members of everything in a package, listed by a process of its own."""
    command = [sys.executable, "-c", LIST_MEMBERS, package]
    listing = json.loads(output_of(*command, env={**os.environ, **environment}))
    return {owner: set(names) for owner, names in listing.items() if not owner.startswith("_")}


@pytest.fixture(scope="module")
def rtx():
    return members("tensorrt_rtx")


@pytest.fixture(scope="module", params=["oldest", "newest"])
def standard(request, tmp_path_factory):
    if sys.platform != "linux" or "TENSORRT_BINDINGS" not in os.environ:
        pytest.skip("needs Linux, and the bindings that tox installs")
    if request.param == "oldest" and sys.version_info >= (3, 14):
        pytest.skip("TensorRT 10.11 has no wheel for this Python")
    folder, stubs = (
        Path(os.environ["TENSORRT_BINDINGS"], request.param),
        tmp_path_factory.mktemp("stubs"),
    )
    binary = folder / "tensorrt_bindings/tensorrt.so"
    symbols = re.findall(r" U ((?:create|get|init)\w+)$", output_of("nm", "-D", binary), re.M)
    code = "".join(f"void {symbol}(void) {{}}\n" for symbol in symbols)
    for name in re.findall(r"NEEDED +(libnv\S+)", output_of("objdump", "-p", binary)):
        output_of("gcc", "-shared", "-fPIC", "-xc", "-", "-o", stubs / name, input=code)
    return members("tensorrt_bindings", PYTHONPATH=str(folder), LD_LIBRARY_PATH=str(stubs))


def last_name(node):
    return getattr(node, "attr", None) or getattr(node, "id", None)


def nodes_for_standard(node):
    """Walk a tree, without the code that runs only if `is_rtx`."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If):
        is_and = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
        if last_name(node.test.values[0] if is_and else node.test) == "is_rtx":
            children = node.orelse
    for child in children:
        yield from nodes_for_standard(child)


def missing(source, standard, rtx):
    """What a module uses that the standard bindings lack, each as "Class.member"."""
    nodes = list(nodes_for_standard(ast.parse(source)))
    words, wanted = set(), set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            words.add(node.attr)
            owner = last_name(node.value)
            if owner == "trt" and not node.attr.startswith("_"):
                wanted.add((node.attr, "__doc__"))  # which everything has
            elif last_name(getattr(node.value, "value", None)) == "trt":
                wanted.add((owner, node.attr))
            wanted.update((name, node.attr) for name in CLASSES_OF.get(owner, []))
        elif isinstance(node, ast.keyword):  # a layer's setting
            words.add(node.arg)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.update([node.value, f"add_{node.value}"])  # an enum's member, or a kind of layer
    # Variables have no types, so a word stands for that member of every class that has it in RTX.
    wanted.update((owner, word) for owner in rtx.keys() & standard for word in rtx[owner] & words)
    optional = {
        node.args[1].value
        for node in nodes
        if isinstance(node, ast.Call) and last_name(node.func) == "hasattr"
    }
    return {
        f"{owner}.{name}".removesuffix(".__doc__")
        for owner, name in wanted
        if name not in standard.get(owner, ()) and optional.isdisjoint([owner, name])
    } - NOT_NEEDED


def test_every_name_exists(standard, rtx):
    found = {path.name: missing(path.read_bytes(), standard, rtx) for path in SOURCES}
    assert {name: lacking for name, lacking in found.items() if lacking} == {}


def test_a_name_that_the_standard_library_lacks_is_found(standard, rtx):
    source = """
handle.is_stream_capturable(stream)
config.set_flag(net.trt.BuilderFlag.VERSION_COMPATIBEL)
library.runtime.engine_host_code_alowed = True
flag = "REQUIRE_USER_ALLOCATION"
if library.is_rtx:
    config.num_compute_capabilities = 1
"""
    assert missing(source, standard, rtx) == {
        "IExecutionContext.is_stream_capturable",
        "BuilderFlag.VERSION_COMPATIBEL",
        "Runtime.engine_host_code_alowed",
        "BuilderFlag.REQUIRE_USER_ALLOCATION",
    }
