"""The table's format, and lookup in it."""

import json
import os
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusetune_core.axes import DTYPE, Axis
from fusetune_core.errors import InputError, TableError
from fusetune_core.jsonstream import MAX_VALUE
from fusetune_core.lookup import MAX_DISTANCE, Index, distance, distance_to
from fusetune_core.shapes import read_shapes, shape_line
from fusetune_core.table import Ban, Entry, Table
from fusetune_core.types import Config, Device, Environment, Problem, canonical

SAVED = Path(__file__).parent / "saved"
DEVICE = Device("cuda", "Card", "sm_90", 132)


def problem(n, layout="none"):
    return Problem.of("k", "forward", "bf16", {"n": n}, {"layout": layout})


def config(tile):
    return Config.of("triton", {"tile": tile})


def entry(n, **changes):
    return replace(
        Entry(problem(n), DEVICE, Environment("abc", "2.13", "triton 3.6"), config(n), time_us=1.5), **changes
    )


TABLE = Table([entry(64), entry(1024), entry(4096, repeatable=False)], [Ban("k", config(7))])


@given(st.permutations(TABLE.entries))
def test_the_same_content_gives_the_same_bytes(entries):
    text = Table(entries, TABLE.bans).dumps()
    assert text == TABLE.dumps() == Table.loads(text).dumps()
    assert sum('"problem":{' in line for line in text.splitlines()) == 3


@given(st.none() | st.floats(1e-9, 1e20) | st.integers(1, 99), st.booleans())
def test_an_entrys_line_is_its_canonical_json(figure, flag):
    made = entry(8, time_us=figure, speedup=figure, pinned=flag, repeatable=not flag)
    assert made.line == canonical(made.to_json())


def test_files_of_format_1_still_open():
    table = Table.read(SAVED / "table-1.json")
    assert (table.entries, table.bans) == (TABLE.entries, TABLE.bans)
    assert read_shapes(SAVED / "shapes-1.jsonl") == {problem(8): 5, problem(16): 1}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_as_an_editor_saves_it(encoding):
    text = json.dumps(json.loads(TABLE.dumps()), indent=4).replace("\n", "\r\n")
    assert Table.loads(text.encode(encoding)).sha256 == TABLE.sha256


def test_every_truncation_is_refused():
    text = TABLE.dumps().rstrip()
    for length in range(len(text)):
        with pytest.raises(TableError, match="truncated"):
            Table.loads(text[:length])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.dumps().replace('"tile":64', '"tile":32'), "does not match its own hash"),
        (TABLE.dumps().replace('"format":1', '"format":2'), "upgrade fusetune"),
        (TABLE.dumps().replace('"device"', '"card"'), "'device' is missing"),
        (TABLE.dumps().replace('"n":64', '"n":"many"'), "size n must be a number"),
        (TABLE.dumps().replace('"n":64', '"n":1024'), "same problem"),
        (TABLE.dumps().replace("1.5", "NaN"), "positive number"),
        ("[]", "no format number"),
        ("[" * 200_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_damage_is_named(text, message):
    with pytest.raises(TableError, match=message):
        Table.loads(text)


def test_a_failed_write_leaves_the_old_table(tmp_path, monkeypatch):
    path = tmp_path / "configs.json"
    TABLE.write(path)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        Table().write(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == TABLE.dumps()


@pytest.mark.parametrize(
    ("n", "tile"), [(64, 64), (200, 64), (300, 1024), (4, 64), (3, None), (0, None), (10**6, None)]
)
def test_the_nearest_entry_within_the_bound(n, tile):
    found = Index(TABLE, DEVICE).find(problem(n))
    assert (found and found.config) == (tile and config(tile))


def test_lookup_passes_over_what_cannot_be_used():
    index = Index(TABLE, DEVICE)
    assert index.find(problem(64, "0-1")) is None
    assert Index(TABLE, replace(DEVICE, units=114)).find(problem(64)) is None
    assert index.find(problem(4096), repeatable_only=True).config == config(1024)
    assert index.find(problem(1000), lambda each: each != config(1024)).config == config(4096)


def test_a_ban_binds_nearest_shape_configs_but_not_another_problems_own():
    index = Index(Table(TABLE.entries, [Ban("k", config(64), problem(100))]), DEVICE)
    assert [index.find(problem(n)).config for n in (100, 90, 64)] == [config(1024), config(1024), config(64)]


def test_spellings_of_axis_values():
    assert {DTYPE.parse(text) for text in ("BF16", "bfloat16", " torch.bfloat16 ")} == {"bf16"}
    assert problem(1.0).key == problem(1).key
    with pytest.raises(InputError, match="Did you mean 'bf16'"):
        DTYPE.parse("bfl16")
    for bad in ("0", "-4", "2.5", "nan", "1e999", True):
        with pytest.raises(InputError, match="n must be a positive whole number"):
            Axis("n", 1).parse(bad)


def test_recorded_shapes_survive_torn_lines_and_windows(tmp_path):
    path, line = tmp_path / "shapes.jsonl", shape_line(problem(8), 2)
    path.write_text(f"{line}\n{line[:40]}\n{line}{line[:3]}", encoding="utf-8-sig", newline="\r\n")
    with pytest.warns(UserWarning, match="torn line 3 and 1 more"):
        assert read_shapes(path) == {problem(8): 4}
    path.write_text(f"hello\n{line}")
    with pytest.raises(InputError, match="line 1: not a recorded shape"):
        read_shapes(path)


def test_an_edited_recording_is_read_or_refused_but_never_miscounted(tmp_path):
    path, line = tmp_path / "shapes.jsonl", shape_line(problem(8), 2)
    path.write_text(line + line.replace("forward", "Forward ").replace("bf16", "bfloat16"))
    assert read_shapes(path) == {problem(8): 4}
    for edited, message in ((line.replace("forward", "forwrd"), "Did you mean"), (f"{line[:-2]},}}\n", "not a record")):
        path.write_text(edited + line)
        with pytest.raises(InputError, match=f"line 1: .*{message}"):
            read_shapes(path)


SIZES = st.tuples(st.sampled_from([0, 1, 2, 3, 8, 24, 64, 100]), st.sampled_from([0.25, 0.5, 1, 4]))


@given(st.sets(SIZES, min_size=1), SIZES, st.integers(0, 3))
def test_lookup_equals_ranking_every_entry(held, wanted, refused):
    def of(sizes):
        return Problem.of("k", "forward", "bf16", dict(zip("ab", sizes, strict=True)))

    table = Table(entry(1, problem=of(sizes), config=config(i % 4)) for i, sizes in enumerate(sorted(held)))
    usable = [each for each in table.entries if each.config != config(refused)]
    ranked = sorted(usable, key=lambda each: (distance(of(wanted), each.problem), each.problem.key))
    expected = next((each for each in ranked if distance(of(wanted), each.problem) <= MAX_DISTANCE), None)
    assert Index(table, DEVICE).find(of(wanted), lambda each: each != config(refused)) == expected


@pytest.mark.parametrize(("sizes", "options"), [({}, {"training": True}), ({"window": 7}, {})])
def test_entries_and_bans_still_match_after_the_kernel_gains_an_axis(sizes, options):
    def gained(n):
        return Problem.of("k", "forward", "bf16", {"n": n, **sizes}, {"layout": "none", **options})

    index = Index(TABLE, DEVICE)
    assert [distance_to(gained(n), index.find(gained(n)).problem) for n in (64, 128)] == [0, 1]
    assert Index(Table(TABLE.entries, [Ban("k", config(64), problem(64))]), DEVICE).banned(gained(64), config(64))
    own = entry(64, problem=gained(64), config=config(5))
    assert Index(Table([*TABLE.entries, own]), DEVICE).find(gained(64)) == own
    assert Index(Table([own]), DEVICE).find(problem(64)) is None


@given(st.text(max_size=6), st.lists(st.text(min_size=1, max_size=4), max_size=3), st.floats(1e-9, 1e20))
def test_any_names_survive_writing_and_reading(text, names, figure):
    odd = Problem.of(text, "forward", text, dict.fromkeys(names, 0.5), {text: text})
    table = Table([entry(1, problem=odd, config=Config.of(text, {text: text}), speedup=figure), entry(2)])
    loaded = Table.loads(table.dumps())
    assert (loaded.entries, loaded.sha256, loaded.dumps()) == (table.entries, table.sha256, table.dumps())


def test_a_table_larger_than_the_readers_window_in_any_order():
    table = Table(entry(n) for n in range(1, 8000))
    data = json.loads(table.dumps())
    for text in (table.dumps(), json.dumps({**data, "entries": data["entries"][::-1]}, sort_keys=True)):
        assert len(text) > 2 * MAX_VALUE
        assert Table.loads(text).entries == table.entries
    with pytest.raises(TableError, match="line 8004"):
        Table.loads(table.dumps()[:-4])


@pytest.mark.parametrize(
    ("start", "item"),
    [("", "[],"), ('{"x":', "0,"), ('{"entries":', "[],"), ('{"entries":[', "{},"), ('{"bans":', "{},")],
)
def test_a_flood_of_values_is_refused_without_being_held(tmp_path, start, item):
    path = tmp_path / "flood"
    path.write_text(f"{start}[{item * 4_000_000}0]")
    for read, message in ((Table.read, "at most|an object|is missing"), (read_shapes, "at most")):
        tracemalloc.start()
        with pytest.raises(InputError, match=message):
            read(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 80e6  # parsing it all takes about 300 MB
