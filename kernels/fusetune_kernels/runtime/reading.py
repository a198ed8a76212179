"""Reads the tables that `load_configs` is given, on one rank or for a whole group."""

import os
import re
from collections.abc import Sequence
from typing import Any

from fusetune_core.errors import InputError, TableError
from fusetune_core.layers import Layer
from fusetune_core.sources import is_url, split_sources
from fusetune_core.table import Table

Source = str | os.PathLike[str] | Table | None
Sources = Source | Sequence[Source]
Hashes = str | Sequence[str | None] | None


def read_layers(sources: Sources, sha256: Hashes = None) -> list[Layer]:
    """A layer for each source but None. The first that cannot be read raises."""
    if sources is None:
        return []
    several = isinstance(sources, list | tuple)
    listed: Any = sources if several else [sources]
    hashes: Any = sha256 if isinstance(sha256, list | tuple) else [None] * len(listed) if sha256 is None else [sha256]
    if len(hashes) != len(listed):
        raise TableError(f"sha256 must list a hash, or None, for each table: {len(listed)}, not {len(hashes)}")
    return [
        _read(source, wanted, f"layer {at}" if several else "the table")
        for at, (source, wanted) in enumerate(zip(listed, hashes, strict=True))
        if source is not None
    ]


def read_listed(text: str) -> tuple[list[Layer], list[str]]:
    """The layers that FUSETUNE_CONFIGS would name with this text, and why each that is missing could not be read."""
    layers, failures = [], []
    for source in split_sources(text.strip()):
        try:
            layers += read_layers(source)
        except TableError as error:
            failures.append(str(error))
    return layers, failures


def _read(source: object, sha256: str | None, name: str) -> Layer:
    """`name` is for a Table, which has none of its own."""
    if sha256 is not None:
        sha256 = str(sha256).strip().lower()
        if not re.fullmatch("[0-9a-f]{64}", sha256):
            raise TableError(f"sha256 must be the 64 hexadecimal digits on a table's second line, not {sha256!r:.80}")
    if isinstance(source, Table):
        table = source
    elif not isinstance(source, str | os.PathLike):
        raise TypeError(f"a table is a path, a URL or a Table, and layers are a list of those, not {source!r:.80}")
    elif is_url(name := os.fspath(source)):
        from fusetune_kernels.runtime.fetch import fetch, shown  # a job that reads a file need not import HTTP and TLS

        table, name = fetch(name.strip(), sha256), shown(name.strip())
    else:
        table = Table.read(name)
    if sha256 is not None and sha256 != table.sha256:
        raise TableError(f"{name} has sha256 {table.sha256}, not the {sha256} that was asked for")
    return Layer(table, name)


def broadcast_layers(sources: Sources, sha256: Hashes, group: Any) -> list[Layer]:
    """Rank 0 of the group reads, and every rank gets its layers or its error."""
    import torch.distributed as dist

    rank = dist.get_rank(group)
    if rank < 0:
        raise InputError(f"rank {dist.get_rank()} is not in the group that it gave to load_configs")
    message: list[Any] = [None, None]  # each table's text and name, and why there are none
    if rank == 0:
        try:
            message[0] = [(table.dumps(), name) for table, name in read_layers(sources, sha256)]
        except Exception as error:  # whatever it is, the other ranks must not be left waiting
            message[1] = str(error) or type(error).__name__
    dist.broadcast_object_list(message, group=group, group_src=0)
    texts, failure = message
    if failure is not None:
        raise TableError(f"rank 0 of the group could not load the table: {failure}")
    return [Layer(Table.loads(text, name), name) for text, name in texts]
