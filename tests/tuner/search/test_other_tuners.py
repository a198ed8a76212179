"""`tune replay` on Kernel Tuner's caches and on T4 results. Every sample is made up."""

import gzip
import json
import math
import sys

import pytest

from fusetune.cli import main
from fusetune.search import recorded_json, recording
from fusetune.search.recording import read_recording
from fusetune_core.errors import InputError
from fusetune_core.types import Config


def open_cache(*entries, names=("TILE",), objective="time"):
    """As a run leaves it before closing it: an entry a line, each followed by a comma."""
    head = json.dumps({"tune_params_keys": names, "objective": objective}, indent=0)[:-2] + ',\n"cache": {'
    return head + "".join(f'\n"{i}": {json.dumps(entry)},' for i, entry in enumerate(entries))


def cache(*entries, **header):
    return open_cache(*entries, **header).removesuffix(",") + "}\n}"


def result(tile, time=2, unit="", **fields):
    params = tile if isinstance(tile, dict) else {"TILE": tile}
    valid = {"configuration": params, "times": {}, "invalidity": "correct", "correctness": 1, "objectives": ["time"]}
    return valid | {"measurements": [{"name": "time", "value": time, "unit": unit}]} | fields


def t4(*results, **metadata):
    return json.dumps({"schema_version": "1.0.0", "metadata": metadata, "results": results}, indent=1)


ENTRIES = {"TILE": 1, "time": "RuntimeFailedConfig"}, {"TILE": 2, "time": 4.0}, {"TILE": 4, "time": 2.5, "more": {}}
CACHE, OPEN = cache(*ENTRIES), open_cache(*ENTRIES)
T4 = t4(result(1, "RuntimeFailedConfig", invalidity="runtime"), result(2, 4.0), result(4, 2.5))
CSV = "tile,status,time_ms\n1,failed,\n2,ok,4\n4,ok,2.5\n"


@pytest.fixture
def save(tmp_path):
    def write(content, name="space"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def read(save):
    """Milliseconds by tile, and the warnings."""

    def run(content):
        found = read_recording(save(content))
        times = {config.params["tile"]: time and round(time * 1e3, 9) for config, time in found.times.items()}
        return times, "\n".join(found.warnings)

    return run


@pytest.fixture
def tune(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["tune", "replay", "--seeds=1", "--json", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("text", [CACHE, OPEN, OPEN[:-1], CACHE[:-1], T4], ids=range(5))
def test_every_form_reads_as_the_csv_does(save, text):
    expected = read_recording(save(CSV))
    windows = (text + "\n").replace("\n", "\r\n")
    for saved in (text, gzip.compress(text.encode()), windows.encode("utf-8-sig"), windows.encode("utf-16")):
        assert read_recording(save(saved, "misnamed.csv")) == expected


def test_a_cache_cut_anywhere_in_its_last_line_keeps_the_rest(read):
    for end in range(OPEN.rindex("\n") + 2, len(OPEN) - 1):
        times, warnings = read(OPEN[:end])
        assert times == {1: None, 2: 4} and "half written" in warnings


def test_a_caches_errors(read):
    entries = [
        {"TILE": 1, "time": "InvalidConfig"},
        {"TILE": 2, "GB/s": "CompilationFailedConfig"},
        {"TILE": 3, "__error__": "InvalidConfig"},
        {"TILE": 4, "__error__": "", "time": 1},
        {"TILE": 5, "times": [1, 2, 6]},
    ]
    assert read(cache(*entries)) == ({2: None, 4: None, 5: 3}, "")


def test_each_invalidity(read):
    kinds = "correct", "compile", "runtime", "timeout", "correctness", "constraints"
    times, warnings = read(t4(*(result(kind, invalidity=kind) for kind in kinds), result("zero", correctness=0)))
    assert (times, warnings) == ({"correct": 2, "zero": None} | dict.fromkeys(kinds[1:-1]), "")


@pytest.mark.parametrize("time", [math.nan, math.inf, None, "n/a", 0, -1, 1e20, 10**400, True, [], {}], ids=range(11))
def test_an_unusable_time_is_a_failure_with_a_warning(read, time):
    for text in (t4(result(1), result(2, time)), cache({"TILE": 1, "time": 2}, {"TILE": 2, "time": time})):
        times, warnings = read(text)
        assert times == {1: 2, 2: None} and "no usable time count as failed: 1, first" in warnings


@pytest.mark.parametrize(
    ("unit", "ms"), [("", 2), ("miliseconds", 2), ("Seconds", 2e3), ("µs", 2e-3), ("nanoseconds", 2e-6)]
)
def test_units(read, unit, ms):
    runs = result(3, measurements=None, times={"runtimes": [1, 3]})
    assert read(t4(result(1), result(2, 5, "ms"), runs, timeunit=unit))[0] == {1: ms, 2: 5, 3: ms}
    assert read(t4(result(1, 2, unit)))[0] == {1: ms}


def test_other_objectives(read):
    times, warnings = read(cache({"TILE": 1, "time": 2, "energy": 9}, objective=["time", "energy"]))
    assert times == {1: 2} and "tuned for energy, but is replayed by time" in warnings
    latency = result(1, objectives=["latency"], measurements=[{"name": "latency", "value": [1, 3], "unit": "s"}])
    assert read(t4(latency))[0] == {1: 2000}


def test_repeats(read):
    repeats = [result(1, 1), result("1", 2), result(1.0, 9), result(1, invalidity="timeout")]
    assert read(t4(*repeats, result(2, invalidity="correctness"), result(2)))[0] == {1: 2, 2: None}


def test_parameters(save, tune):
    usual = {"Shape": [1, 2], "Type": "Float4", "n": "16", "N": None, "x": math.nan, "implementation": 3}
    path = save(t4(result(usual | {"op": "T"}), result(usual | {"op": "t"}, 1)))
    params = {"shape": "[1, 2]", "type": "float4", "n": 16, "N": "null", "x": "nan", "implementation": 3}
    assert list(read_recording(path).times) == [Config.of("recorded", params | {"op": op}) for op in "Tt"]
    assert json.loads(tune(path, "--trials=2")[1])[0]["score"] == 1


def test_a_warm_start_across_formats_with_a_constant_parameter(save, tune):
    space = save("tile,status,time_ms\n" + "".join(f"{n},ok,{1 if n == 13 else 10}\n" for n in range(40)))
    entries = [{"TILE": n, "WIDTH": 15, "time": time} for n, time in [(13, 3), (2, 50)]]
    warm = save(cache(*entries, names=["TILE", "WIDTH"], objective="energy"), "warm")
    code, out, err = tune(space, "--trials=1", "--warm", warm)
    assert (code, json.loads(out)[0]["score"]) == (0, 1)
    assert "tuned for energy" in err and "in common" not in err


BAD = {
    "neither a Kernel Tuner cache": '{"metadata": {}}',
    'nor T4, which has "results"': "[{}]",
    "holds no configs": open_cache(),
    "that meet its constraints": t4(result(1, invalidity="constraints")),
    "no optimum": t4(result(1, invalidity="compile")),
    "ends too soon": T4[:-2],
    "not valid JSON at line 8": CACHE.replace("4.0", "4,0"),
    "needs tune_params_keys": '{"cache": {}}',
    "cache must be an object": '{"tune_params_keys": [], "cache": 1}',
    "cache['0'] must be an object": cache(1),
    "lacks the parameter 'TILE'": cache({"time": 1}),
    "It was tuned for score": cache({"TILE": 1, "score": -0.3}, objective="score"),
    "results[0] is the first without one": t4(result(1, measurements=[])),
    "results must be a list": '{"results": {}}',
    "results[1]: a T4 result is an object": t4(result(1), 2),
    "configuration must be an object": t4(result(1, configuration=[1])),
    "each measurement must be an object": t4(result(1, measurements=[1])),
    "Did you mean 'compile'": t4(result(1, invalidity="compiler")),
    "unknown unit of time 'cycles'": t4(result(1, 2, "cycles")),
    "unknown unit of time 'ticks'": t4(result(1), timeunit="ticks"),
    "results[1]: warps is in some configs": t4(result(1), result({"TILE": 2, "warps": 4})),
    "unprintable character": t4(result({"implementation": "\ud800"})),
    "limit of 64": t4(result({f"p{n}": 1 for n in range(65)})),
    "32 levels": '{"a":' * 33 + "1" + "}" * 33,
    "nested deeper": "[" * 200_000,
    "too many digits": '{"results": ' + "9" * 5000 + "}",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_gets_one_message(tune, save, message):
    code, out, err = tune(save(BAD[message], "bad.json"))
    assert (code, out) == (2, "")
    assert "bad.json" in err and message in err


@pytest.mark.parametrize("limit", ["MAX_ENTRIES", "MAX_VALUES", "MAX_CONTAINERS"])
def test_limits_of_count(read, monkeypatch, limit):
    monkeypatch.setattr(recorded_json, limit, 2)
    with pytest.raises(InputError, match=r"limit of (.* or )?2\b"):
        read(T4)


def test_json_has_its_own_limit_of_size(read, monkeypatch):
    monkeypatch.setattr(recording, "MAX_BYTES", 10)
    monkeypatch.setattr(recording, "MAX_JSON_BYTES", 2**20)
    assert read(T4)[0]
    large = T4.encode().ljust(2**20 + 1)
    for saved in (large, gzip.compress(large)):
        with pytest.raises(InputError, match="limit of 1 MiB for JSON"):
            read(saved)
