"""Copying the results of several databases into one."""

import os
from collections.abc import Callable, Sequence

from fusetune.store.creating import open_or_create
from fusetune.store.store import open_store
from fusetune.store.types import Added
from fusetune.store.wire import dump_batch, load_batch
from fusetune_core.errors import InputError


def merge(
    target: str, sources: Sequence[str], tell: Callable[[str], object] = lambda _: None
) -> list[tuple[str, Added]]:
    """What each source added, by its name. Retractions come along. Pins, bans, releases and tokens do not.

    Every source is opened before the target is touched. Its records then pass the same checks as those that a node
    sends to a server, a batch at a time, so a merge that was interrupted can simply be repeated.
    """
    for source in sources:
        open_store(source).close()
    merged = []
    with open_or_create(target, tell) as into:
        for source in sources:
            with open_store(source) as other:
                total = Added()
                try:
                    into.retractions.merge(other.retractions.all())  # first, so that their runs never count
                    for batch in other.outbox.batches() if not _same_file(source, target) else ():
                        total = Added(*map(sum, zip(total, into.ingest(load_batch(dump_batch(batch))), strict=True)))
                except (ValueError, KeyError, TypeError) as error:
                    raise InputError(f"cannot import all of {other.name}: {error}") from None
                merged.append((other.name, total))
    return merged


def _same_file(a: str, b: str) -> bool:
    """`tune import *.db` names the target too. Copying it into itself would be harmless, but slow."""
    return os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b)
