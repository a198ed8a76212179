"""The `--label` option."""

from typing import Annotated

import typer

from fusetune.cli.streams import as_text
from fusetune_core.errors import InputError

MAX_LABELS, MAX_LENGTH = 32, 200

Labels = Annotated[
    list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="A label of the run. May be repeated.")
]


def parse_labels(given: list[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for each in map(as_text, given or ()):
        key, equals, value = (part.strip() for part in each.partition("="))
        if not (key and equals):
            raise InputError(f"a label is KEY=VALUE, not {each!r:.80}")
        if max(len(key), len(value)) > MAX_LENGTH:
            raise InputError(f"a label's key and value are each at most {MAX_LENGTH} characters: {each!r:.80}")
        if labels.setdefault(key, value) != value:
            raise InputError(f"the label {key!r} is given twice, with different values")
    if len(labels) > MAX_LABELS:
        raise InputError(f"a run takes at most {MAX_LABELS} labels")
    return labels
