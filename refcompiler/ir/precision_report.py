"""What autocast did, for `explain`."""

import dataclasses
from typing import NamedTuple

import torch


class Row(NamedTuple):
    name: str
    op: str
    place: str
    dtype: torch.dtype
    reason: str
    multiply_adds: int


@dataclasses.dataclass(frozen=True)
class PrecisionReport:
    low: torch.dtype
    rows: list[Row]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        lowered = [row for row in self.rows if row.dtype == self.low]
        heading = f"Autocast: {len(lowered)} of {len(self.rows)} nodes"
        if total := sum(row.multiply_adds for row in self.rows):
            heading += (
                f" and {sum(row.multiply_adds for row in lowered) / total:.1%} of multiply-adds"
            )
        lines = [f"{heading} in {short_name(self.low)}; {'; '.join(self.notes)}"]
        width = max((len(row.name) for row in self.rows), default=0)
        for row in self.rows:
            place = f" ({row.place})" if row.place else ""
            lines.append(f"  {row.name:{width}}  {short_name(row.dtype):8}  {row.reason}{place}")
        return "\n".join(lines)


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
