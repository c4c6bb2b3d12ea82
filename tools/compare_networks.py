"""Shows how a change alters the TensorRT networks that the compiler writes.

    python -m tools.compare_networks REVISION [--tier standard] [--match 'fusions/*']

It converts the quick tier and the architectures twice, with a git revision and with the working
tree, and prints a diff for each case whose networks or segments differ. It exits with 1 if any
does. No engine is built, so it needs no GPU.

The recording half also runs against old revisions, so it uses only names that they have too.
"""

import argparse
import difflib
import fnmatch
import hashlib
import importlib
import json
import re
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
# Those that only name a layer, repeat its inputs and outputs, or hold the weights hashed below.
NOT_SETTINGS = {"name", "metadata", "num_inputs", "num_outputs", "weights", "kernel", "bias"}


def describe(net):
    """One line for each layer that an output needs, in an order that depends only on the graph."""
    trt, definition = net.trt, net.definition
    layers = list(map(definition.get_layer, range(definition.num_layers)))
    makers = {x.get_output(i).name: (x, i) for x in layers for i in range(x.num_outputs)}
    classes = {name[1:-5].upper(): getattr(trt, name) for name in dir(trt) if name[-5:] == "Layer"}
    lines, names = [], {}

    def visit(tensor):
        if tensor is None or tensor.name not in makers:
            return tensor and f"{tensor.name}:{tensor.dtype.name}{list(tensor.shape)}"
        layer, index = makers[tensor.name]
        if layer.name not in names:
            inputs = [visit(layer.get_input(i)) for i in range(layer.num_inputs)]
            kind = trt.ILayer.type.fget(layer).name
            layer.__class__ = classes[kind.replace("_", "")]
            weights = [digest(x) for x in net.layer_weights.get(layer.name, [])]
            work = f"{kind}({', '.join([*map(str, inputs), *settings(layer), *weights])})"
            # Named by what it computes, so that one new layer does not renumber all the others.
            result = f"{layer.get_output(0).dtype.name}{list(layer.get_output(0).shape)}"
            names[layer.name] = f"{kind.lower()}_{hashlib.sha256(work.encode()).hexdigest()[:8]}"
            lines.append(f"{names[layer.name]}: {result} = {work}")
        return f"{names[layer.name]}.{index}"

    outputs = [visit(definition.get_output(i)) for i in range(definition.num_outputs)]
    return [*lines, f"return {', '.join(outputs)}"]


def settings(layer):
    for name, attribute in sorted(vars(type(layer)).items()):
        if isinstance(attribute, property) and name not in NOT_SETTINGS:
            try:
                value = getattr(layer, name)
                text = str(list(value) if hasattr(value, "__len__") else value)
            except (RuntimeError, ValueError, TypeError):  # an input has replaced the setting
                continue
            yield f"{name}={re.sub(' at 0x[0-9a-f]+', '', text)}"


def digest(tensor):
    content = tensor.flatten().view(torch.uint8).numpy().tobytes()
    return f"weights={hashlib.sha256(content).hexdigest()[:8]}"


def selected_cases(tier, pattern):
    from refcompiler.testing.cases import TIERS, Cases

    tiers = TIERS[: TIERS.index(tier) + 1]
    for path in sorted(Path("conformance").rglob("test_*.py")):
        module = importlib.import_module(".".join(path.with_suffix("").parts))
        for holder in [x for x in vars(module).values() if isinstance(x, Cases)]:
            for case in holder.by_id.values():
                is_wanted = case.tier in tiers or case.id.startswith("architectures/")
                if is_wanted and fnmatch.fnmatchcase(case.id, pattern):
                    yield holder, case.id


def record(output, tier, pattern):
    """Write the listing of each case and frontend as JSON, with the code in the working folder."""
    sys.path.insert(0, str(Path.cwd()))
    from refcompiler.conversion import builder
    from refcompiler.testing import adapters

    warnings.simplefilter("ignore")
    sys.setrecursionlimit(100_000)
    torch.set_num_threads(1)
    torch._dynamo.config.allow_rnn = True
    networks, listings, cpu = [], {}, torch.device("cpu")
    builder.build = lambda translation, stop: networks.append(describe(translation.net))
    adapter = adapters.load("refcompiler")
    for holder, case_id in selected_cases(tier, pattern):
        for frontend in adapter.doors:
            networks.clear()
            torch.compiler.reset()
            try:
                with torch.no_grad():
                    case = holder.get(case_id, cpu)
                    args, kwargs = case.calls(cpu)[0]
                    given = case.build(cpu), args, kwargs, case.leaves, case.options
                    compiled = adapter.compile(adapters.Request(frontend, *given))
                    compiled.run(*args, **kwargs)
            except Exception as error:  # such as a missing package, or a graph break under export
                lines = [f"raises {type(error).__name__}"]
            else:
                lines = [str(compiled.placement()), *(x for net in sorted(networks) for x in net)]
            listings[f"{case_id} [{frontend}]"] = lines
    Path(output).write_text(json.dumps(listings))


def compare(revision, tier, pattern):
    with tempfile.TemporaryDirectory() as folder:
        old = Path(folder) / "old"
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, old], check=True)
        commit = subprocess.check_output(["git", "rev-parse", revision], cwd=ROOT, text=True)
        subprocess.run(["git", "checkout", "--quiet", commit.strip()], cwd=old, check=True)

        def listings(tree, name):
            output = Path(folder) / name
            options = ["--record", output, "--tier", tier, "--match", pattern]
            subprocess.run([sys.executable, __file__, revision, *options], cwd=tree, check=True)
            return json.loads(output.read_text())

        with ThreadPoolExecutor() as pool:
            before, after = pool.map(listings, (old, ROOT), ("old.json", "new.json"))
    shared = sorted(before.keys() & after.keys())
    changed = [name for name in shared if before[name] != after[name]]
    for name in changed:
        diff = difflib.unified_diff(before[name], after[name], name, name, n=0, lineterm="")
        print(*diff, sep="\n")
    converted = [name for name in shared if not after[name][0].startswith("raises")]
    print(
        f"{len(changed)} of {len(shared)} compilations differ; {len(converted)} of those ran, and "
        f"{len(before.keys() ^ after.keys())} more are on one side only."
    )
    return 1 if changed or not converted else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("revision", help="the git revision to compare the working tree with")
    parser.add_argument("--tier", default="quick", choices=("quick", "standard", "full"))
    parser.add_argument("--match", default="*", help="only the case ids that fit this pattern")
    parser.add_argument("--record", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.record:
        record(options.record, options.tier, options.match)
    else:
        sys.exit(compare(options.revision, options.tier, options.match))
