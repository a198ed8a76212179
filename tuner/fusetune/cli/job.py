"""`tune record` and `tune exec`: run the user's own command, with Triton's autotuner hooked in all its processes."""

import os
import shutil
import signal
import subprocess
import warnings
from collections import Counter
from itertools import chain
from typing import Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, say
from fusetune.cli.outputs import check_output
from fusetune_core.errors import InputError, unknown
from fusetune_core.layers import Layer, find_device
from fusetune_core.shapes import read_recording
from fusetune_core.sources import CONFIGS, ENTRIES_FROM, is_url, join_sources, split_sources
from fusetune_core.startup import ON_MISS, hook_children
from fusetune_core.table import Table

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_OWN_OPTIONS_FIRST = {"allow_interspersed_args": False}

Command = Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="Such as python train.py, or torchrun ...")]


def register(app: typer.Typer) -> None:
    app.command(context_settings=_OWN_OPTIONS_FIRST)(record)
    app.command("exec", context_settings=_OWN_OPTIONS_FIRST)(exec_)


def exec_(
    command: Command,
    configs: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TABLE",
            help=f"A file or a URL. Repeat it to layer tables: a later one wins.  [env var: {CONFIGS}]",
        ),
    ] = None,
    entries_from: Annotated[
        str | None,
        typer.Option(
            envvar=ENTRIES_FROM, metavar="DEVICE", help="Use this device's entries where the job's own has none."
        ),
    ] = None,
    on_miss: Annotated[
        str, typer.Option(metavar="tune|first|error", help="For a launch that the table does not cover.")
    ] = "tune",
) -> None:
    """Run a job in which every @triton.autotune kernel takes its config from the table.

    On a miss, `tune` lets Triton benchmark as usual, `first` takes the first config, and `error` raises.
    """
    if (rule := on_miss.strip().lower()) not in ON_MISS:
        raise unknown("--on-miss", on_miss, ON_MISS)
    environment = {**os.environ, **_table_variables(configs, entries_from)}
    hook_children(environment, rule)
    _require_program(command)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None


def _table_variables(configs: list[str] | None, entries_from: str | None) -> dict[str, str]:
    """Checks what it can with no network. A job would only warn of a broken table, and then benchmark."""
    given = [split_sources(each) for each in configs or ()]
    if not all(given):
        raise InputError("--configs needs a file or a URL, and was given neither")
    if entries_from is not None and not entries_from.strip():
        raise InputError("--entries-from needs the name of a device in the table")
    sources = list(chain(*given)) or split_sources(os.environ.get(CONFIGS, ""))
    files = [Layer(Table.read(source), source) for source in sources if not is_url(source)]
    if entries_from is not None and files and len(files) == len(sources):
        find_device(entries_from, files)
    absolute = (source if is_url(source) else os.path.abspath(os.path.expanduser(source)) for source in sources)
    variables = {CONFIGS: join_sources(absolute), ENTRIES_FROM: entries_from}
    return {name: value for name, value in variables.items() if value}


def record(
    command: Command,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The recording. If it exists, it is added to.")
    ] = "shapes.jsonl",
) -> None:
    """Run a job, and record its kernel calls: those of fusetune's kernels, and every @triton.autotune launch."""
    path = os.path.abspath(check_output(output, DEFAULT_DB))
    with warnings.catch_warnings(action="ignore"):
        if os.path.isfile(path):
            read_recording(path)  # refuses to add lines to any other kind of file
    environment = {**os.environ, "FUSETUNE_RECORD": path}
    hook_children(environment, "tune")
    _require_program(command)
    status = _run(command, environment)
    _summarize(path, output)
    if status < 0:  # it was killed, so whoever waits for us must see the same signal
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise typer.Exit(status)


def _require_program(command: list[str]) -> None:
    if shutil.which(command[0]) is None:
        raise InputError(f"cannot run {command[0]}: there is no such program. A script needs `python` before it")


def _run(command: list[str], environment: dict[str, str]) -> int:
    def forward(number: int, frame: object) -> None:
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _in_the_foreground():  # a terminal signals us both
            job.send_signal(number)

    try:
        job = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
    for number in _FORWARDED:
        signal.signal(number, forward)
    return job.wait()


def _in_the_foreground() -> bool:
    return any(os.isatty(stream) and os.tcgetpgrp(stream) == os.getpgrp() for stream in (0, 1, 2))


def _summarize(path: str, shown: str) -> None:
    """It goes to standard error, and cannot change the exit status: both are the job's."""
    try:
        with warnings.catch_warnings(action="ignore"):
            recording = read_recording(path) if os.path.isfile(path) else None
    except InputError as error:
        say(f"warning: {error}", err=True)
        return
    if recording is None:
        say("Nothing was recorded: the job called no fusetune kernel and no @triton.autotune kernel.", err=True)
        return
    kernels, launches = Counter(p.kernel for p in recording.calls), sum(map(len, recording.launches.values()))
    say(
        f"{shown} holds {len(recording.calls):,} problems of {len(kernels):,} kernels, "
        f"with {launches:,} autotuned launches to repeat.",
        err=True,
    )
    for note in recording.unrepeatable():
        say(note, err=True)
