"""What the commands say where pins meet bans, the default is banned, a race is lost or a time is flagged."""

import json
from dataclasses import replace

import pytest

from fusetune import select
from fusetune.select.fallback import fallback
from fusetune_core.records import PRUNED
from fusetune_core.table import Ban
from fusetune_core.types import Config
from support.history import DEFAULT, OTHER_DEVICE, TORCH, config, make_round, make_study, make_trial
from support.team import fill_flagged, fill_times


def squeezed(text):
    return " ".join(text.split())


@pytest.fixture
def study(store):
    (only,) = fill_times(store, [({}, 1e-5)])
    return only


def test_explain_keeps_the_round_under_a_pin_from_outside_it(tune, store, run, study):
    store.add_trial(study, make_trial(run, config(16), 15e-6))
    tune("pin block=16 --reason small")
    found = json.loads(tune("explain --json"))
    assert [each["verdict"] for each in found["candidates"]] == ["winner", "best in round", "slower", "slower"]
    assert [each["ratio"]["value"] for each in found["candidates"][1:]] == pytest.approx([1, 2, 3])
    assert found["baseline"] == config(64).to_json() and "time / best's" in squeezed(tune("explain"))


def test_explain_never_names_a_banned_default_as_if_it_were_allowed(tune, study):
    assert f"falls back to the default: {DEFAULT}" in tune("explain")
    tune("ban default --reason hangs")
    assert "falls back to torch (the usual default is banned)" in tune("explain")
    assert "A job runs torch (the usual default is banned)" in tune("explain --seq-len 1000000")
    tune("ban torch --reason slow")
    assert f"A job runs {DEFAULT} (all defaults are banned" in tune("explain --seq-len 1000000")


def test_the_fallback_follows_the_scope_of_bans_and_admits_what_is_not_recorded():
    study = make_study()
    elsewhere = [Ban("rope", DEFAULT, None, OTHER_DEVICE), Ban("rope", DEFAULT, make_study(seq_len=2).problem, None)]
    assert fallback(study, elsewhere) == ("triton", DEFAULT, "")
    several = replace(study, spaces={**study.spaces, "torch": {"backend": ("math", "flash")}})
    bans = [Ban("rope", each, None, None) for each in (DEFAULT, Config.of("torch", {"backend": "math"}))]
    assert str(fallback(several, bans[:1])) == "the default config of torch (the usual default is banned)"
    assert str(fallback(several, bans)).endswith("and this one may be)")


def test_rules_warn_of_the_pins_that_they_displace(tune, study):
    tune("pin default --reason first")
    assert tune.stderr == ""
    tune("pin torch --reason second")
    assert f"warning: This replaces pin 1 of {DEFAULT}" in tune.stderr
    tune("ban torch --reason third")
    assert "warning: This overrules pin 2 of torch" in tune.stderr
    assert "Pin 2 is overruled by ban 3" in tune("pin") and "Pin 2 (overruled by ban 3)" in tune("explain")
    tune("ban --undo 3")
    assert tune.stderr == "" and [rule["idle"] for rule in json.loads(tune("pin --json"))] == [""]


def test_publishing_what_a_rival_just_published_says_that_it_is_live(tune, store, study):
    select.publish(store, reviewed_against=None, who="a rival")
    assert "a rival published release 1 with the same content, so it is already live" in tune("publish --against 0", 1)


def test_show_and_explain_give_flags(tune, store):
    fill_flagged(store)
    out = squeezed(tune("show"))
    assert "Implausible: in 1 result" in out and "Misdated: in 1 result" in out
    assert [list(row["flags"]) for row in json.loads(tune("show --json"))] == [[], ["implausible"], ["misdated"]]
    out = squeezed(tune("explain --seq-len 8192"))
    assert "Implausible: a trial's time" in out and f"{config(64)} implausible 0.00100" in out
    assert "Misdated: the deciding round" in tune("explain --seq-len 16384")


def test_regret_takes_no_ratio_from_a_pruned_round(store, run):
    a, b = config(64), config(128)
    near, own = make_study(seq_len=1000), make_study(seq_len=1010)
    store.add_round(near, make_round(run, {DEFAULT: 2e-5, a: 1e-5}, noise=0))
    store.add_round(own, make_round(run, {a: 1.5e-5, b: 1e-5}, noise=0, created=1.0))
    store.add_round(own, make_round(run, {a: 9e-5, b: 1e-5}, noise=0, created=2.0, samples=1, notes={PRUNED: 12}))
    store.add_round(own, make_round(run, {TORCH: 3e-5, b: 1e-5}, noise=0, created=3.0))
    (found,) = select.regret(store)
    assert found.worst == pytest.approx(0.5)
