"""Rule-based autocast on a small network that has a `torch.autocast` region of its own."""

import torch
from torch import nn

import refcompiler

device = "cuda" if torch.cuda.is_available() else "cpu"


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 16, 3, padding=1)
        self.relu1, self.relu2 = nn.ReLU(), nn.ReLU()
        self.pool1, self.pool2 = nn.MaxPool2d(2), nn.MaxPool2d(2)
        self.flatten, self.fc1 = nn.Flatten(), nn.Linear(16 * 8 * 8, 10)

    def forward(self, x):
        values = {"input": x}
        for name in ("conv1", "relu1", "pool1", "conv2", "relu2", "pool2", "flatten"):
            values[name] = x = getattr(self, name)(x)
        with torch.autocast(x.device.type, dtype=torch.float16):
            values["fc1"] = self.fc1(x)
            values["log"] = torch.log(torch.abs(values["fc1"]) + 1)
        return values


torch.manual_seed(0)
model, x = Network().eval().to(device), torch.randn(8, 3, 32, 32, device=device)
compiled = refcompiler.compile(
    torch.export.export(model, (x,)).module(),
    inputs=[x],
    enable_autocast=True,
    autocast_low_precision_type=torch.bfloat16,
    autocast_excluded_nodes={"^conv1$", "relu"},
    autocast_excluded_ops={"torch.ops.aten.flatten.using_ints"},
    autocast_calibration_dataloader=torch.utils.data.DataLoader(x.cpu(), batch_size=2),
)
print(refcompiler.explain(compiled))

with torch.no_grad():
    actual, expected = compiled(x), model(x)
for name, value in actual.items():
    low = name in ("pool1", "conv2", "pool2")
    assert value.dtype == (torch.bfloat16 if low else expected[name].dtype), name
    torch.testing.assert_close(value.float(), expected[name].float(), rtol=1e-2, atol=1e-2)
