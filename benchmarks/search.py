"""Scores the search on recorded spaces, beside random search and other tuners, and times its choices.

    python benchmarks/search.py FOLDER [--peers]     FOLDER holds KERNEL__ANYTHING.csv[.gz], as `tune replay` reads
    python benchmarks/search.py FOLDER --record      first fills FOLDER by timing our CPU kernels exhaustively

A score is the best time recorded over the best found. Scores do not depend on the machine; choice times do.
"""

import argparse
import json
import math
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from search_peers import PEERS, Times

from fusetune.cli.common import print_table
from fusetune.search import Prior, Search
from fusetune.search.recording import Recording, read_recording
from fusetune.search.replay import scores, search_times
from fusetune_core.space import Space
from fusetune_core.types import Config

Recordings = Mapping[str, Recording]
Searcher = Callable[[str, int, int], Times]  # a file's name, trials and a seed

TRIALS = (10, 25, 50, 100)
SECTIONS = ("cold", "warm", "partial", "shuffled", "unrelated", "choice")
TARGETS = {"cold": {25: 0.93, 50: 0.965, 100: 0.985}, "warm": {10: 0.95, 25: 0.98}}
MISLED_BY, CHOICE_SECONDS = 0.02, 0.02

# Two shapes a kernel, so that each can warm the other.
OURS = {
    "rope": ["--seq-len=256,2048", "--heads=32", "--head-dim=128"],
    "rms_norm": ["--seq-len=256,2048"],
    "layer_norm": ["--seq-len=256,2048"],
    "attention": [],
    "kronecker": [],
}


def record(folder: Path, kernels: Sequence[str]) -> None:
    from fusetune.select import replay_csv
    from fusetune.store import Filter, open_store

    folder.mkdir(parents=True, exist_ok=True)
    db = str(folder / "recorded.db")
    for kernel in kernels:
        flags = [f"--kernel={kernel}", *OURS[kernel], "--strategy=exhaustive", "--trials=100000", "--device=cpu"]
        subprocess.run([sys.executable, "-m", "fusetune", "run", *flags, f"--db={db}"], check=True, stdout=sys.stderr)
    with open_store(db) as store:
        for row in store.catalog().find(Filter(state="current")):
            sizes = "x".join(str(size) for _, size in row.study.problem.sizes)
            (folder / f"{row.study.problem.kernel}__{sizes}.csv").write_text("".join(replay_csv(store, row)))


def priors_for(section: str, name: str, recordings: Recordings, seed: int) -> list[Prior]:
    """The kernel's other files: whole, 100 rows of each, with their times shuffled, or with another kernel's times."""
    rng, kernel = random.Random(seed), name.partition("__")[0]
    kin = [each.times for other, each in recordings.items() if other != name and other.partition("__")[0] == kernel]
    strangers = [each.times for other, each in recordings.items() if other.partition("__")[0] != kernel]
    priors = []
    for times in kin if section != "cold" else ():
        if section == "partial":
            times = dict(rng.sample(list(times.items()), min(100, len(times))))
        elif section == "shuffled" or (section == "unrelated" and not strangers):
            times = dict(zip(times, rng.sample(list(times.values()), len(times)), strict=True))
        elif section == "unrelated":  # stretched over these rows in order, so that it is smooth, and wrong
            foreign = list(rng.choice(strangers).values())
            times = {config: foreign[i * len(foreign) // len(times)] for i, config in enumerate(times)}
        priors.append(Prior(times))
    return priors


def searchers(recordings: Recordings, sections: Sequence[str], peers: bool) -> Iterator[tuple[str, Searcher, int]]:
    """Each contender, with the trials that it is run for."""

    def ours(section: str, strategy: str = "model") -> Searcher:
        return lambda name, trials, seed: search_times(
            recordings[name], trials, strategy=strategy, seed=seed, priors=priors_for(section, name, recordings, seed)
        )

    def theirs(peer: Callable[[Recording, int, int], Times]) -> Searcher:
        return lambda name, trials, seed: peer(recordings[name], trials, seed)

    if "cold" in sections:
        yield "random", ours("cold", "random"), 100
    for label, peer in PEERS.items() if peers else ():
        yield label, theirs(peer), 100
    for section in sections:
        if section != "choice":
            yield section, ours(section), 100 if section == "cold" else 50


def choice_seconds(spaces: Mapping[str, Space], clock: Callable[[Config], float | None], priors: list[Prior]) -> Times:
    """The CPU time of telling and asking at each of trials 200 to 219."""
    search, taken = Search(spaces, priors=priors), []
    config = search.ask()
    while config is not None and len(taken) < 219:
        seconds, start = clock(config), time.process_time()
        search.tell(config, seconds)
        config = search.ask()
        taken.append(time.process_time() - start)
    return taken[199:]


def choices(recordings: Recordings) -> dict[str, Times]:
    def bowl(config: Config) -> float:
        return 1 + sum((math.log2(float(value)) - i % 7) ** 2 for i, (_, value) in enumerate(config.values))

    def grid(parameters: int) -> dict[str, Space]:
        lists = {f"p{i}": [2**power for power in range(10)] for i in range(parameters)}
        return {"made-up": Space(lists, lambda params: params["p0"] * params["p1"] <= 4096)}

    earlier = Search(grid(9), strategy="random", seed=1)
    history = [Prior({c: bowl(c) for _ in range(100) if (c := earlier.ask())}, i / 50) for i in range(300)]
    largest = max(recordings, key=lambda name: len(recordings[name].times))
    recording, kin = recordings[largest], priors_for("warm", largest, recordings, 0)
    return {
        f"{largest}, warm": choice_seconds(recording.spaces, recording.times.__getitem__, kin),
        "a grid of 1e9": choice_seconds(grid(9), bowl, []),
        "a grid of 1e9, 300 priors": choice_seconds(grid(9), bowl, history),
        "a grid of 1e20": choice_seconds(grid(20), bowl, []),
    }


def verdicts(means: Mapping[str, Mapping[int, float]]) -> Iterator[list[str]]:
    targets = dict(TARGETS)
    if "cold" in means:
        targets |= {section: {50: means["cold"][50] - MISLED_BY} for section in ("shuffled", "unrelated")}
    for section, wanted in targets.items():
        for trials, target in wanted.items() if section in means else ():
            score = means[section][trials]
            yield [
                f"{section}, {trials} trials",
                f"{target:.3f}",
                f"{score:.3f}",
                "met" if score >= target else "MISSED",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--sections", nargs="*", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--peers", action="store_true", help="also Optuna and Kernel Tuner, which must be installed")
    parser.add_argument("--record", nargs="*", choices=OURS, metavar="KERNEL", help="these kernels, or else all")
    parser.add_argument("--json", type=Path, help="also write every figure here")
    args = parser.parse_args()
    if args.record is not None:
        record(args.folder, args.record or list(OURS))
    paths = sorted([*args.folder.glob("*.csv"), *args.folder.glob("*.csv.gz")])
    if not paths or args.seeds < 1:
        parser.error(f"this needs at least one seed, and a .csv or .csv.gz file in {args.folder}")
    recordings = {path.name.removesuffix(".gz").removesuffix(".csv"): read_recording(path) for path in paths}

    by_file, means, seeds = {}, {}, range(args.first_seed, args.first_seed + args.seeds)
    for label, searcher, most in searchers(recordings, args.sections, args.peers):
        counts = [count for count in TRIALS if count <= most]
        by_file[label] = rows = {
            name: scores(recording, (searcher(name, most, seed) for seed in seeds), counts)
            for name, recording in recordings.items()
        }
        means[label] = {count: statistics.fmean(row[i] for row in rows.values()) for i, count in enumerate(counts)}
        table = [
            [name, *map("{:.3f}".format, row)] for name, row in (rows | {"mean": [*means[label].values()]}).items()
        ]
        print_table(["file", *(f">{count}" for count in counts)], table, f"{label}, {args.seeds} seeds")
    if judged := list(verdicts(means)):
        print_table(["case", ">target", ">score", ""], judged)
    timed = {name: taken for name, taken in choices(recordings).items() if taken} if "choice" in args.sections else {}
    if timed:
        table = [
            [
                name,
                f"{statistics.median(t) * 1e3:.1f}",
                f"{max(t) * 1e3:.1f}",
                "met" if max(t) < CHOICE_SECONDS else "MISSED",
            ]
            for name, t in timed.items()
        ]
        print_table(["space", ">median ms", ">worst ms", ""], table, "Choosing trials 201 to 220")
    if args.json:
        args.json.write_text(json.dumps({"means": means, "files": by_file, "choice_seconds": timed}, indent=2))


if __name__ == "__main__":
    main()
