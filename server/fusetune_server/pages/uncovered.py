"""What jobs call that the live release does not cover."""

from fusetune.store import Store
from fusetune_server.pages.query import Context, Query


def gather(store: Store, query: Query) -> Context:
    raise NotImplementedError
