"""The server under load, on SQLite and Postgres: `python benchmarks/server.py`. Prints Markdown.

Every trial here is synthetic. What is measured is a real `tune serve` process, over loopback, with tokens in use.
"""

import argparse
import contextlib
import functools
import math
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from fusetune import select
from fusetune.remote import Client, push
from fusetune.store import Batch, Filter, RunRow, open_store
from support import history, pushing
from support.postgres import Postgres
from support.server import Server, make_token

TRIALS_A_STUDY = 50
NODES = 16
RECORDED = 2000  # problems that a job called
DEVICES = (history.DEVICE, history.OTHER_DEVICE)
PAGE_TARGET_MS = 300

PAGES = (
    "/",
    "/winners",
    "/winners?sort=-time",
    "/explore",
    "/studies/{study}",
    "/compare",
    "/benchmarks",
    "/benchmarks?series={series}",
    "/runs",
    "/uncovered",
    "/releases",
    "/metrics",
)
CALLS = (
    "/health/ready",
    "/revision",
    "/runs",
    "/summary",
    "/facets",
    "/devices/{device}",
    "/studies",
    "/studies?sort=over_torch&axis=dtype=bf16",
    "/studies/{study}",
    "/studies/{study}/trials",
    "/studies/{study}/rounds",
    "/studies/{study}/trials.csv",
    "/studies/{study}/replay.csv",
    "/pivot?device={device}&by=seq_len&by=head_dim",
    "/layouts",
    "/compare?device_a=GPU&device_b=CPU",
    "/rules",
    "/review",
    "/releases",
    "/releases/latest/diff/1",
    "/releases/latest/table",
    "/table",
)

Figures = dict[str, str]


def grow(db: str, before: int, after: int) -> None:
    """From one number of trials to another: one kernel on two devices, and a release of all but the last few.

    There is also a job's recording, and a benchmark with a commit for every 10,000 trials.
    """
    first, last = (trials // TRIALS_A_STUDY // len(DEVICES) for trials in (before, after))
    with open_store(db, create=True) as store:
        for device in DEVICES:
            history.fill(store, last - first - 2, TRIALS_A_STUDY, device=device, first=first, per_batch=100)
        select.publish(store, reviewed_against=store.releases.page().total or None, who="benchmark")
        for device in DEVICES:
            history.fill(store, 2, TRIALS_A_STUDY, device=device, first=last - 2)
        calls = (pushing.called(after + n, seq_len=n) for n in range(1, RECORDED + 1))
        pushing.push(store, *calls)
        commits = range(before // 10_000, after // 10_000)
        store.add_run(run := history.make_run())
        points = [({"n": 2**power, "dtype": "fp32"}, commit) for commit in commits for power in range(10)]
        times = {"torch": 1e-3, "mine": 5e-4}
        store.ingest(Batch(comparisons=[history.make_comparison(run, times, p, commit=c) for p, c in points]))
        assert sum(row.trials for row in store.catalog().rows) >= after


def milliseconds(api: httpx.Client, method: str, url: str, **options: object) -> float:
    began = time.perf_counter()
    api.request(method, url, **options).raise_for_status()
    return 1000 * (time.perf_counter() - began)


def p95(times: list[float]) -> float:
    return sorted(times)[math.ceil(0.95 * len(times)) - 1]


def shown(time_ms: float) -> str:
    return f"{time_ms:.0f}" if time_ms < PAGE_TARGET_MS else f"**{time_ms:.0f}**"


def reads(server: Server, token: str, requests: int) -> Figures:
    """The server remembers what it has worked out until the database changes, so each route is timed both ways."""
    figures = {}
    with open_store(server.db, write=True) as store, server.client(token) as api:
        rows, run = store.catalog().rows, history.make_run()
        store.add_run(run)
        live = next(row.study for row in rows if row.study.device == run.device)
        names = {"device": rows[0].device_id, "series": store.benchmarks.series()[0].id}
        for route in (*PAGES, *(f"/api/v1{call}" for call in CALLS)):
            urls = (server.url + route.format(study=rows[i * 7919 % len(rows)].id, **names) for i in range(10**6))
            fresh = []
            for _ in range(3):
                store.add_round(live, history.make_round(run, {history.DEFAULT: 2e-5, history.TORCH: 6e-5}))
                fresh.append(milliseconds(api, "GET", next(urls)))
            steady = [milliseconds(api, "GET", next(urls)) for _ in range(requests)]
            figures[f"`GET {route}`"] = f"{shown(p95(steady))} / {shown(statistics.median(fresh))}"
    return figures


def writes(server: Server, token: str, requests: int) -> Figures:
    times: dict[str, list[float]] = {}
    with server.client(token) as api:

        def timed(name: str, path: str, body: object = None) -> None:
            times.setdefault(name, []).append(milliseconds(api, name.split()[0], path, json=body))

        for number, study in enumerate(api.get("/studies", params={"limit": requests}).json()["items"]):
            for kind in ("bans", "pins"):
                rule = {"study": study["id"], "config": history.TORCH.to_json(), "reason": "benchmark"}
                timed(f"POST /api/v1/{kind}", f"/{kind}", rule)
                if kind == "pins" and number < 3:
                    review = api.get("/review").json()
                    seen = {name: review[name] for name in ("reviewed_against", "sha256")}
                    timed("POST /api/v1/releases", "/releases", seen)
                    for page in ("/releases/latest", "/uncovered"):
                        timed(f"GET {page}, the first after a release", server.url + page)
                    newest = {"reviewed_against": seen["reviewed_against"] + 1}
                    timed("POST /api/v1/releases/1/rollback", "/releases/1/rollback", newest)
                timed("DELETE /api/v1/rules/{rule}", f"/rules/{api.get('/rules').json()['items'][0]['id']}")
    return {f"`{name}`": shown(p95(each)) for name, each in times.items()}


def retraction(server: Server, token: str) -> Figures:
    """Of the largest run, which is its problems' only one, and of a later run that measured them all again."""
    with open_store(server.db, write=True) as store, server.client(token) as api:

        def timed(row: RunRow) -> str:
            path = f"/runs/{row.run.id}/retraction"
            times = milliseconds(api, "POST", path, json={"reason": "benchmark"}), milliseconds(api, "DELETE", path)
            return " / ".join(f"{each / 1000:.2f}" for each in times) + f" ({row.progress.planned:,} problems)"

        largest = max(store.runs(device="GPU").items, key=lambda row: row.trials)
        figures = {"retracting the largest run / undoing that, s (target 5)": timed(largest)}
        count = len(store.catalog().find(Filter("rope", "GPU")))
        history.fill(store, count, 10, started=history.EPOCH + count, per_batch=100)
        again = store.runs().items[0]
        return figures | {"the same for a run that had replaced others, s (target 5)": timed(again)}


def export_seconds(db: str, folder: str) -> float:
    command = [sys.executable, "-m", "fusetune", "export", "--db", db, "-o", f"{folder}/configs.json"]
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def peak_megabytes(server: Server) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


def node(number: int, trials: int, folder: str, url: str, ready: "multiprocessing.synchronize.Barrier") -> None:
    with open_store(f"{folder}/node-{number}.db", create=True) as store, Client(url) as client:
        studies = trials // TRIALS_A_STUDY
        history.fill(store, studies, TRIALS_A_STUDY, kernel="sent", seed=number, first=number * studies)
        ready.wait(300)
        for _ in push(store, client):
            pass


def trial_ids(db: str) -> list[str]:
    with open_store(db) as store:
        return [row.trial.id for row in store.trial_rows([row.id for row in store.catalog().find(Filter("sent"))])]


def nodes(server: Server, token: str, trials: int) -> Figures:
    """Each node is a process that pushes its own database, on the same cores as the server."""
    os.environ["FUSETUNE_TOKEN"] = token
    context = multiprocessing.get_context("fork")
    ready = context.Barrier(NODES + 1)
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=node, args=(number, trials, folder, server.url, ready), daemon=True)
            for number in range(NODES)
        ]
        for process in processes:
            process.start()
        ready.wait(300)
        began = time.perf_counter()
        for process in processes:
            process.join(300)
        seconds = time.perf_counter() - began
        assert [process.exitcode for process in processes] == [0] * NODES
        sent = {id_ for number in range(NODES) for id_ in trial_ids(f"{folder}/node-{number}.db")}
    stored = trial_ids(server.db)
    return {
        f"{NODES} nodes sending {len(sent):,} trials, trials a second (target 2,000)": f"{len(sent) / seconds:,.0f}",
        "lost / doubled (target 0 / 0)": f"{len(sent - set(stored))} / {len(stored) - len(set(stored))}",
    }


def measure(db: str, token: str, folder: str, requests: int, node_trials: int) -> Figures:
    with Server(db) as server:
        figures = reads(server, token, requests) | writes(server, token, requests)
        figures["`tune export`, the whole process, s (target 2)"] = f"{export_seconds(db, folder):.2f}"
        sending = nodes(server, token, node_trials) | retraction(server, token) if node_trials else {}
        return figures | {"server's peak memory, MB (target 500)": f"{peak_megabytes(server):.0f}"} | sending


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, nargs="+", default=[100_000, 1_000_000], help="rising multiples of 1000")
    parser.add_argument("--requests", type=int, default=20, help="for each route")
    parser.add_argument("--node-trials", type=int, default=2000, help="sent by each node, into the largest database")
    options = parser.parse_args()
    columns: dict[str, Figures] = {}
    with contextlib.ExitStack() as stack:
        folder, postgres = map(stack.enter_context, (tempfile.TemporaryDirectory(), Postgres(fsync=True)))
        databases = {"SQLite": f"{folder}/server.db", "Postgres": postgres.new_database()}
        tokens = {name: make_token(db, "benchmark", "publish") for name, db in databases.items()}
        for before, size in zip([0, *options.trials], options.trials, strict=False):
            print(f"storing {size:,} synthetic trials", file=sys.stderr)
            with ProcessPoolExecutor(len(databases)) as pool:  # ended before anything is timed
                list(pool.map(functools.partial(grow, before=before, after=size), databases.values()))
            postgres.execute("ANALYZE", databases["Postgres"])  # as autovacuum would have by now
            for name, db in databases.items():
                print(f"measuring {name}", file=sys.stderr)
                node_trials = options.node_trials if size == options.trials[-1] else 0
                columns[f"{name}, {size:,}"] = measure(db, tokens[name], folder, options.requests, node_trials)
    print(
        f"Synthetic trials, {TRIALS_A_STUDY} a study; {os.cpu_count()} cores shared by server, database and clients. "
        f"A GET shows milliseconds: the p95 of {options.requests} requests / the median of 3 that follow a new "
        f"result. A write shows its p95 (of 3 for releases). Bold misses the target of {PAGE_TARGET_MS} ms.\n"
    )
    print(f"| trials stored | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in list(columns.values())[-1]:
        print(f"| {name} | {' | '.join(figures.get(name, '') for figures in columns.values())} |")


if __name__ == "__main__":
    main()
