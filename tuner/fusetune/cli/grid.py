"""Tables and sentences that fit the terminal's width, which is 80 columns when the output is piped."""

import re
import shutil
import textwrap
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from rich.cells import cell_len, chop_cells

from fusetune.cli.common import printable, say
from fusetune.cli.program import as_typed

GAP = 2
_TEXT = 20  # a text column is not wrapped to less than this
_WORD = 30  # nor to less than its longest word, up to this
_HEADING = 10  # a longer word in a heading may be broken

Row = Sequence[str]


def width() -> int:
    return max(shutil.get_terminal_size((80, 24)).columns, 60)


def say_wrapped(text: str) -> None:
    """Each line after the first is indented."""
    for number, part in enumerate(printable(as_typed(text)).split("\n")):
        indents = "  " * bool(number), "  "
        for line in textwrap.TextWrapper(width(), *indents, break_on_hyphens=False).wrap(part):
            say(line, verbatim=True)


def least_width(column: str, cells: Sequence[str]) -> int:
    """The room that a column needs. A name that starts with ">" is aligned right, and its cells are never wrapped."""
    heading = min(max(map(cell_len, _parts(column.removeprefix(">"))), default=0), _HEADING)
    longest = max(map(cell_len, cells), default=0)
    if not column.startswith(">"):
        word = max((cell_len(word) for cell in cells for word in cell.split()), default=0)
        longest = min(longest, max(min(word, _WORD), _TEXT))
    return max(heading, longest, 1)


def print_grid(columns: Row, sections: Mapping[str, Sequence[Row]]) -> None:
    """One table, in which each section's rows follow its heading. A section named "" has no heading."""
    names = [column.removeprefix(">") for column in columns]
    cells = [[row[i] for rows in sections.values() for row in rows] for i in range(len(columns))]
    widths = list(map(least_width, columns, cells))

    def spare() -> int:
        return width() - sum(widths) - GAP * (len(widths) - 1)

    while spare() < 0 and max(widths) > _HEADING:
        widths[widths.index(max(widths))] -= 1
    for i, own in enumerate(cells):
        widths[i] += max(min(max(map(cell_len, own), default=0) - widths[i], spare()), 0)
    if sum(max(cell_len(name) - room, 0) for name, room in zip(names, widths, strict=True)) <= spare():
        widths = [max(cell_len(name), room) for name, room in zip(names, widths, strict=True)]

    def put(stacks: Sequence[Sequence[str]]) -> None:
        for line in zip_longest(*stacks, fillvalue=""):
            pads = [" " * (room - cell_len(text)) for text, room in zip(line, widths, strict=True)]
            texts = [p + t if c.startswith(">") else t + p for c, t, p in zip(columns, line, pads, strict=True)]
            say((" " * GAP).join(texts).rstrip(), verbatim=True)

    headings = [_fill(_parts(name), room) for name, room in zip(names, widths, strict=True)]
    put([[""] * (max(map(len, headings)) - len(lines)) + lines for lines in headings])
    say("─" * (width() - spare()))
    for heading, rows in sections.items():
        say_wrapped(heading and f"{heading}:")
        for row in rows:
            put([_fill(re.findall(r"\S+ ?", printable(text)), room) for text, room in zip(row, widths, strict=True)])


def _parts(name: str) -> list[str]:
    """A heading may break after a space or an underscore."""
    return re.findall(r"[^ _]+[ _]?|_", printable(name))


def _fill(parts: Sequence[str], room: int) -> list[str]:
    lines = [""]
    for part in parts:
        if lines[-1] and cell_len(lines[-1] + part.rstrip()) > room:
            lines.append("")
        lines[-1] += part
    return [piece for line in lines for piece in chop_cells(line.rstrip(), room) or [""]]
