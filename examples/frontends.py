"""One model through both frontends (export and `torch.compile`), with an op kept in PyTorch."""

import torch
from torch import nn

import refcompiler

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Tanh(), nn.Conv2d(8, 2, 1)
)
model = model.eval().to(device)
options = {"min_block_size": 1, "torch_executed_ops": {"torch.ops.aten.tanh.default"}}

batches = refcompiler.Input(
    min_shape=(1, 3, 16, 16), opt_shape=(4, 3, 16, 16), max_shape=(8, 3, 16, 16)
)
ahead_of_time = refcompiler.compile(model, inputs=[batches], **options)
on_first_call = torch.compile(model, backend="refcompiler", options=options)

with torch.no_grad():
    for size in (1, 5):
        x = torch.randn(size, 3, 16, 16, device=device)
        for compiled in (ahead_of_time, on_first_call):
            torch.testing.assert_close(compiled(x), model(x), rtol=5e-3, atol=5e-3)

print(refcompiler.explain(ahead_of_time))
