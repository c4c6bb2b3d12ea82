"""A `torch.library` op joins the TensorRT segment once it has a converter."""

import torch
from torch import nn

import refcompiler


@torch.library.custom_op("example::soft_cap", mutates_args=())
def soft_cap(x: torch.Tensor, limit: float = 30.0) -> torch.Tensor:
    return limit * torch.tanh(x / limit)


@soft_cap.register_fake
def _(x, limit=30.0):
    return torch.empty_like(x)


@refcompiler.converter(soft_cap, check=lambda x, limit: None if limit else "the limit is zero")
def convert_soft_cap(net, x, limit):
    return net.activation("TANH", x.to(torch.float32) / limit) * limit


class Model(nn.Linear):
    def forward(self, x):
        return soft_cap(super().forward(x), 2.0).softmax(-1)


device = "cuda" if torch.cuda.is_available() else "cpu"
model, x = Model(16, 8).eval().to(device), torch.randn(4, 16, device=device)
compiled = refcompiler.compile(model, inputs=[x], require_full_compilation=True)

with torch.no_grad():
    torch.testing.assert_close(compiled(x), model(x), rtol=5e-3, atol=5e-3)
print(refcompiler.explain(compiled))
