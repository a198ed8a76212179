import pytest

from fusetune.select import build_table
from fusetune.store import Filter, NotFound, open_store, short_id
from fusetune_core.errors import InputError
from support import history
from support.history import DEFAULT, ENVIRONMENT, EPOCH, NEWER_ENVIRONMENT, make_run, make_study, make_trial


def exported(store, where=None):
    return [entry.environment for entry in build_table(store, where).entries]


def test_older_environments_are_stale_with_the_cause(store):
    history.fill(store, 2, environment=NEWER_ENVIRONMENT, started=EPOCH + 100)
    history.fill(store, 3)
    history.fill(store, 1, device=history.OTHER_DEVICE)
    stale = store.catalog().find(Filter(state="stale"))
    assert len(stale) == 3
    assert {row.stale for row in stale} == {
        "source changed from aaaaaaaaaaaa to bbbbbbbbbbbb, compiler changed from triton 3.6.0 to triton 3.7.0"
    }
    assert exported(store) == [NEWER_ENVIRONMENT, NEWER_ENVIRONMENT, ENVIRONMENT]
    assert exported(store, Filter(device="GPU", environment=short_id(ENVIRONMENT.key))) == [ENVIRONMENT] * 3
    with pytest.raises(InputError, match="matches both"):
        exported(store, Filter(environment="torch 2.11"))


def test_going_back_to_an_environment_makes_it_current(store):
    studies = history.fill(store, 2)
    history.fill(store, 2, environment=NEWER_ENVIRONMENT, started=EPOCH + 100)
    assert exported(store) == [NEWER_ENVIRONMENT] * 2
    again = make_run(started=EPOCH + 200)
    store.add_run(again)
    store.add_study(again.id, studies[0])
    assert exported(store) == [ENVIRONMENT] * 2


def test_an_environment_with_no_winner_displaces_nothing(store):
    history.fill(store, 2)
    run = make_run(started=EPOCH + 100)
    store.add_run(run)
    store.add_trial(make_study(environment=NEWER_ENVIRONMENT), make_trial(run, DEFAULT, status="compile_error"))
    assert exported(store) == [ENVIRONMENT] * 2
    assert len(store.catalog().find(Filter(state="undecided"))) == 1


def test_filters_take_values_as_people_spell_them(store):
    history.fill(store, 30, 3)
    history.fill(store, 2, 3, kernel="norm", device=history.OTHER_DEVICE)
    catalog = store.catalog()
    assert len(catalog.find(Filter("rope", axes={"dtype": ["torch.BFloat16"]}))) == 24
    assert len(catalog.find(Filter("rope", axes={"seq_len": ["512", 1024.0], "transpose": ["2-3"]}))) == 4
    assert len(catalog.find(Filter(device="made-up cpu"))) == 2
    assert catalog.find(Filter(axes={"seq_len": ["many"]})) == catalog.find(Filter(axes={"no": ["1"]})) == []
    facets = catalog.facets(Filter("rope"))
    assert facets.values["seq_len"] == [512, 1024, 2048, 4096]
    assert facets.values["transpose"] == ["none", "0-1", "2-3"]
    assert catalog.facets().kernels == ["norm", "rope"]
    with pytest.raises(NotFound):
        catalog.get("nothing")
    with pytest.raises(InputError, match="Did you mean 'stale'"):
        Filter(state="stael")


def test_a_reader_follows_a_writer_and_keeps_its_old_snapshot(store, database_url):
    with open_store(database_url) as reader:
        history.fill(store, 2)
        before = reader.catalog()
        assert reader.catalog() is before
        history.fill(store, 3, seed=1)
        assert [row.trials for row in before.rows] == [12, 12]
        assert [row.trials for row in reader.catalog().rows] == [24, 24, 12]
        with open_store(database_url) as fresh:
            assert [row.to_json() for row in fresh.catalog().rows] == [row.to_json() for row in reader.catalog().rows]
        with pytest.raises(InputError, match="read-only"):
            reader.add_run(make_run())
