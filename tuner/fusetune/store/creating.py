"""Opening a database that may not exist yet. A command says when it made one, since the name may be misspelled."""

import os
from collections.abc import Callable

from fusetune.store.store import Store, open_store
from fusetune_core.errors import InputError


def open_or_create(location: str, tell: Callable[[str], object], *, wal: bool = True) -> Store:
    """Opens a store for writing. If it has to be created, `tell` gets a sentence that says where."""
    try:
        return open_store(location, write=True, wal=wal)
    except InputError:  # any cause other than its absence is raised again by the next line
        store = open_store(location, create=True, wal=wal)
    place = store.name if "://" in store.name else os.path.realpath(os.path.expanduser(store.name))
    tell(f"Created a new, empty database at {place}")
    return store
