from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from fusetune.select import build_table, publish, review
from fusetune.store import Conflict, NotFound, open_store
from fusetune_core.errors import InputError
from fusetune_core.table import Table
from support import history


def test_a_release_never_changes_and_a_rollback_is_a_new_one(store):
    history.fill(store, 2)
    store.rules.ban("rope", history.TORCH, who="ops", reason="a test")
    table = build_table(store)
    first = publish(store, reviewed_against=None, who="ops", name="v1.0", note="first")
    assert not review(store).diff
    history.fill(store, 1, first=2)
    assert review(store).diff.counts == {"changed": 0, "added": 1, "removed": 0, "retimed": 0, "unchanged": 2}
    publish(store, reviewed_against=1, who="ops")
    assert store.releases.get("v1.0") == store.releases.get("1") == store.releases.get(table.sha256) == first
    back = store.releases.rollback("v1.0", reviewed_against=2, who="lead")
    assert (back.number, back.restores, back.who, store.releases.get("latest")) == (3, 1, "lead", back)
    assert store.releases.content(back) == table.dumps().encode()
    assert store.releases.table(back).dumps() == table.dumps()
    assert [each.entries for each in store.releases.page().items] == [2, 3, 2]


def test_of_two_publishers_one_wins(store, database_url):
    history.fill(store, 3)
    entries, ready = build_table(store).entries, Barrier(2)

    def attempt(count):
        with open_store(database_url, write=True) as own:
            ready.wait()
            try:
                return own.releases.publish(Table(entries[:count]), reviewed_against=None, who=f"person {count}")
            except Conflict as conflict:
                return conflict

    with ThreadPoolExecutor() as pool:
        won, lost = sorted(pool.map(attempt, (1, 2)), key=lambda result: isinstance(result, Conflict))
    assert store.releases.page().items == [won]
    assert f"{won.who} published release 1" in str(lost)


def test_only_the_table_that_was_reviewed_is_published(store):
    history.fill(store, 2)
    seen = review(store)
    history.fill(store, 1, first=2)
    with pytest.raises(Conflict, match="changed since"):
        publish(store, reviewed_against=seen.base, sha256=seen.table.sha256, who="ops")
    assert store.releases.latest() is None


def test_bad_releases_are_refused(store):
    with pytest.raises(InputError, match="nothing to publish"):
        publish(store, reviewed_against=None, who="ops")
    history.fill(store, 1)
    publish(store, reviewed_against=None, who="ops", name="v1")
    with pytest.raises(InputError, match="nothing would change"):
        publish(store, reviewed_against=1, who="ops")
    history.fill(store, 1, first=1)
    for name in ("v1", "latest", "7", "a/b", "a" * 64, "x" * 65):
        with pytest.raises(InputError, match="name"):
            publish(store, reviewed_against=1, who="ops", name=name)
    for reference in (2, 2**80, "v2", "\0"):
        with pytest.raises(NotFound):
            store.releases.get(reference)
    assert store.releases.page().total == 1
