"""Lays out lines and tables as text or Markdown, so that a report's own text stays text."""

import re
from collections.abc import Collection, Iterator, Sequence

FORMATS = ("text", "markdown")


def printable(text: str) -> str:
    """Drop colour codes, and escape the characters that a terminal or XML would not take."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", text)
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in plain)


def one_line(text: str, width: int = 10_000) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= width else line[: width - 3] + "..."


def literal(text: str, markdown: bool) -> str:
    """A report's text as one line. In Markdown it is a code span, where nothing is markup."""
    line = one_line(text)
    if not (markdown and line):
        return line
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def table(
    rows: Sequence[Sequence[str]], markdown: bool = False, right: Collection[int] = ()
) -> Iterator[str]:
    """The first row is the header. `right` has the columns to align to the right."""
    if markdown:
        rule = ["--:" if index in right else "---" for index in range(len(rows[0]))]
        for row in (rows[0], rule, *rows[1:]):
            # Doubling any backslashes before a bar keeps them from cancelling its escape.
            yield "| " + " | ".join(re.sub(r"(\\*)\|", r"\1\1\\|", cell) for cell in row) + " |"
        return
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = enumerate(zip(row, widths, strict=True))
        yield "  ".join(x.rjust(n) if i in right else x.ljust(n) for i, (x, n) in cells).rstrip()
