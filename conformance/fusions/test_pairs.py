"""Each common op feeds each other one, since a backend may fuse or reorder any two neighbours.

Every dimension has the same size, so a rewrite that takes the wrong one raises no error.
"""

import re

from refcompiler.testing.cases import Cases
from refcompiler.testing.templates import bundles, parsing
from refcompiler.testing.templates.bundles import Axis

cases = Cases("pairs", one_frontend=True)

# These read `y` and keep its shape, `s`. They are in the notation of templates.
ANY_RANK = {
    "bias": "y + W(4)",
    "residual": "X(*s) - y",
    "scale": "y * W(4, 1)",
    "negative-factor": "y * -1.5",
    "division": "y / X(*s, within=(1, 2))",
    "relu": "y.relu()",
    "clamp": "y.clamp(-0.5, 0.75)",
    "sigmoid": "y.sigmoid()",
    "where": "torch.where(M(4, 1), y, 0.5)",
    "transpose": "y.transpose(1, 0)",
    "flip": "y.flip(-1)",
    "pad": "F.pad(y, (1, -1, -1, 1))",
    "cat": "torch.cat([X(4, 1, *s[2:]), y[:, 1:]], 1)",
    "index": "y[:, I(4, within=(-4, 4))]",
    "softmax": "y.softmax(1)",
    "cumsum": "y.cumsum(-2)",
    "layer-norm": "F.layer_norm(y, [4], W(4), W(4), 0.25)",
    "batch-norm": "F.batch_norm(y, B(4), B(4, within=(0.5, 2)), W(4), W(4))",
}
ON_IMAGES = {
    "conv": "F.conv2d(y, W(4, 4, 3, 3), W(4), padding=1)",
    "depthwise-conv": "F.conv2d(y, W(4, 1, 3, 3), padding=2, dilation=2, groups=4)",
    "conv-transpose": "F.conv_transpose2d(y, W(4, 2, 3, 3), W(4), padding=1, groups=2)",
    "max-pool": "F.max_pool2d(y, 3, 1, 1)",
    "avg-pool": "F.avg_pool2d(y, 3, 1, 1, count_include_pad=False)",
    "channels-last": "y.permute(0, 2, 3, 1)",
    "matmul": "y @ X(*s)",
}
ON_MATRICES = {
    "linear": "F.linear(y, W(4, 4), W(4))",
    "addmm": "torch.addmm(W(4, 1), W(4, 4), y, beta=0.5, alpha=-2)",
}
# These only make a `y`,
SOURCES = {
    "sum": "X(*s, 3).sum(-1)",
    "amax": "X(3, *s).amax(0)",
    "slice": "X(*s[:-1], 9)[..., 1::2]",
    "split": "X(4, 8, *s[2:]).chunk(2, 1)[1]",
    "expand": "X(4, 1, *s[2:]).expand(s)",
    "reshape": "X(2, 8, *s[2:]).transpose(0, 1).reshape(s)",
    "embedding": "F.embedding(I(*s[:-1], within=(0, 5)), W(5, 4))",
    "scatter": "torch.ones(s, device=device).index_add(1, I(4, within=(0, 4)), X(*s))",
    "cast": "X(*s, dtype=i8).float()",
}
# and these only read one.
SINKS = [
    "y.sum(1)",
    "y.mean((-2, -1), True)",
    "y.amin(-1)",
    "y.var(0)",
    "y[1:, ::2] * 2",
    "y[:, -1] * 2",
    "y.reshape(2, -1, 8) * 2",
    "y * y",
]


def crossed(name, rank, first, seconds):
    first = re.sub(r"\by\b", "X(*s)", first)
    program = f"s = {(4,) * rank}; y = {first}; return each({', '.join(seconds)})"
    return parsing.parse(f"def {name.replace('-', '_')}(): {program}")[0]


STEPS = ANY_RANK | ON_IMAGES
TEMPLATES = [
    *(crossed(f"after-{k}", 4, x, [*STEPS.values(), *SINKS]) for k, x in (STEPS | SOURCES).items()),
    *(
        crossed(f"after-{k}", 2, x, [*(ANY_RANK | ON_MATRICES).values(), *SINKS])
        for k, x in ON_MATRICES.items()
    ),
    *(
        crossed(f"before-{k}", 2, f"each({', '.join((ANY_RANK | SOURCES).values())})", [x])
        for k, x in ON_MATRICES.items()
    ),
]
# The standard tier starts from another op of the same kind as each of these.
LATER = (
    "residual|scale|negative-factor|division|clamp|sigmoid|where|cumsum|cast|amax|split"
    "|flip|conv-transpose|channels-last|embedding|scatter|layer-norm|before-addmm"
    "|after-(addmm|avg-pool|bias|depthwise|index|matmul|softmax|expand)"
    "|after-(batch-norm|max-pool|pad|relu|reshape|slice|sum)"
)
for template in TEMPLATES:
    tier = "full" if re.search(LATER, template.name) else "standard"
    bundles.add(cases, template, "float32", Axis(), tier)
