"""The list of runs."""

from fusetune.store import Store
from fusetune_server.pages.query import PAGE_SIZE, Context, Query


def gather(store: Store, query: Query) -> Context:
    pages = query.pages(store.runs(limit=1).total)
    return {"runs": store.runs(offset=pages["offset"], limit=PAGE_SIZE).items, "pages": pages}
