import pytest

from fusetune.select import build_table, decide
from fusetune.store import Conflict, NotFound
from fusetune_core.errors import InputError
from fusetune_core.lookup import Index
from support import history
from support.history import DEFAULT, DEVICE, TORCH, config, make_round, make_study, make_trial

STUDY, LONGER, FAST, SECOND = make_study(), make_study(seq_len=2048), config(64), config(128)
WHY = {"who": "ops", "reason": "a test"}


@pytest.fixture(autouse=True)
def _decided(store, run):
    for study in (STUDY, LONGER):
        store.add_round(study, make_round(run, {DEFAULT: 3e-5, FAST: 1e-5, SECOND: 2e-5, TORCH: 6e-5}))


def winners(store):
    return [entry.config for entry in build_table(store).entries]


def test_a_pin_wins_until_it_is_lifted(store):
    first = store.rules.pin(STUDY, SECOND, **WHY)
    pin = store.rules.pin(STUDY, TORCH, **WHY)
    assert winners(store) == [TORCH, FAST]
    assert build_table(store).entries[0].pinned
    assert decide(store, STUDY).over_default.value == pytest.approx(0.5, rel=0.02)
    assert store.rules.all() == [pin]
    lifted = store.rules.lift(pin.id, who="lead")
    assert (lifted.who, lifted.reason, lifted.lifted_by) == ("ops", "a test", "lead")
    assert store.rules.lift(pin.id, who="late") == lifted
    assert winners(store) == [FAST, FAST]
    assert [rule.id for rule in store.rules.all(lifted=True)] == [pin.id, first.id]


def test_a_pin_needs_an_ok_trial_and_a_reason(store, run):
    store.add_trial(STUDY, make_trial(run, config(16), status="crash"))
    store.add_trial(STUDY, make_trial(run, SECOND, status="wrong"))
    kept = store.rules.pin(STUDY, TORCH, **WHY)
    for chosen, reason, message in [(config(16), "x", "no ok trial"), (SECOND, "x", "was wrong"), (FAST, " ", "empty")]:
        with pytest.raises(InputError, match=message):
            store.rules.pin(STUDY, chosen, who="ops", reason=reason)
    assert store.rules.all() == [kept]


def test_a_pin_holds_in_a_new_environment_once_it_has_run_there(store, run):
    store.rules.pin(STUDY, SECOND, **WHY)
    newer = make_study(environment=history.NEWER_ENVIRONMENT)
    store.add_round(newer, make_round(run, {DEFAULT: 3e-5, FAST: 1e-5}))
    assert decide(store, newer).winner == FAST
    store.add_trial(newer, make_trial(run, SECOND))
    assert (decide(store, newer).winner, decide(store, newer).over_default) == (SECOND, None)
    store.add_trial(newer, make_trial(run, SECOND, status="wrong"))
    assert decide(store, newer).winner == FAST


def test_a_ban_changes_old_and_new_decisions(store, run):
    ban = store.rules.ban("rope", FAST, **WHY)
    assert store.rules.ban("rope", FAST, **WHY) == ban
    store.add_round(make_study(seq_len=4096), make_round(run, {DEFAULT: 3e-5, FAST: 1e-5}))
    assert winners(store) == [SECOND, SECOND, DEFAULT]
    with pytest.raises(InputError, match="ops banned it"):
        store.rules.pin(STUDY, FAST, **WHY)
    store.rules.lift(ban.id, who="ops")
    assert (winners(store), build_table(store).bans) == ([FAST] * 3, ())


def test_a_ban_overrules_a_pin(store, run):
    store.add_trial(STUDY, make_trial(run, config(16)))
    store.rules.pin(STUDY, config(16), **WHY)
    store.rules.ban("rope", config(16), **WHY)
    assert winners(store) == [FAST, FAST]


def test_a_ban_keeps_to_its_scope_and_binds_lookup(store):
    store.rules.ban("rope", SECOND, device=history.OTHER_DEVICE, **WHY)
    store.rules.ban("rope", FAST, problem=STUDY.problem, **WHY)
    assert winners(store) == [SECOND, FAST]
    assert Index(build_table(store), DEVICE).find(make_study(seq_len=2000).problem).config == SECOND


def test_unknown_things_are_not_found(store):
    for ask in (lambda: store.rules.lift(2**70, who="a"), lambda: store.rules.ban("none", FAST, **WHY)):
        with pytest.raises(NotFound):
            ask()


def test_tokens_are_found_until_revoked(store):
    token = store.tokens.add("hash-1", name="node", role="submit")
    assert (store.tokens.find("hash-1"), store.tokens.find("hash-2")) == (token, None)
    with pytest.raises(Conflict, match="already named"):
        store.tokens.add("hash-2", name="node", role="read")
    store.tokens.revoke("node")
    assert store.tokens.find("hash-1") is None
    with pytest.raises(NotFound):
        store.tokens.revoke("node")
    store.tokens.add("hash-2", name="node", role="read")
    assert [each.revoked is None for each in store.tokens.all()] == [False, True]
