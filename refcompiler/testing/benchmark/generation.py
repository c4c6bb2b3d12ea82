"""A workload that generates text: one compiled model takes a prompt, and then single tokens."""

import torch

from refcompiler.testing.cases import Case
from refcompiler.testing.oracle.records import Call

FIRST_TOKEN, NEXT_TOKEN = POINTS = "first_token", "next_token"
_TIMED_STEPS = 32


class Generation(Case):
    """`args` are the tokens, whose length ranges from 1 to the prompt's, and their position."""

    def calls(self, device: torch.device, count: int | None = None) -> list[Call]:
        """A step, since the first call is the example to compile with. Then two short texts."""
        first, second = (self._text(device, steps=2, seed=self.seed + n) for n in range(2))
        (token, start), _ = first[1]
        return [((token.clone(), start * 0), {}), *first, *second][:count]

    def timed_calls(self, device: torch.device) -> dict[str, list[Call]]:
        prompt, *steps = self._text(device, _TIMED_STEPS, self.seed)
        return {FIRST_TOKEN: [prompt], NEXT_TOKEN: steps}

    def _text(self, device: torch.device, steps: int, seed: int) -> list[Call]:
        generator, calls, start = torch.Generator().manual_seed(seed), list[Call](), 0
        for point in ("max", *["opt"] * steps):
            tokens = self.args[0].draw(point, generator, device)
            calls.append(((tokens, torch.tensor(start, device=device)), {}))
            start += tokens.shape[1]
        return calls
