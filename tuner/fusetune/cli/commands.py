"""The top-level command: its list of commands by task, and what is applied to every one of them."""

import inspect
from typing import Any

from typer.core import TyperGroup

from fusetune.cli.program import as_typed
from fusetune.cli.streams import as_text

TASKS = {
    "Measure": {
        "run": "Find the fastest correct config for each problem of a sweep.",
        "bench": "Compare functions across sizes, and with an earlier commit.",
        "kernels": "List the kernels, with their axes and presets.",
        "compile": "Compile a sweep's Triton configs for a GPU, without one.",
        "doctor": "Say what this machine can do, and how to fix what it cannot.",
    },
    "Adopt a library's @triton.autotune kernels": {
        "record": "Run a job, and record its kernel calls.",
        "audit": "Check that all the configs of each recorded launch agree.",
        "exec": "Run a job with every kernel's config from the table.",
    },
    "Read the results": {
        "show": "Show each problem's winner and what it gains.",
        "explain": "Say why a problem gets its config.",
        "report": "Write the dashboard's findings as one HTML file.",
        "replay": "Score the search on a recorded space.",
    },
    "Give jobs a table": {
        "export": "Write the table that jobs load, or the trials as CSV.",
        "check": "Time a table's entries again, to find regressions.",
        "diff": "Show what changes from one table to another.",
        "pin": "Make a config win one problem on one device.",
        "ban": "Keep a config out of tables and lookup.",
        "publish": "Publish the winners as the next release, or roll back.",
    },
    "Work as a team": {
        "serve": "Serve the dashboard and the JSON API.",
        "token": "Make, list and revoke the server's access tokens.",
        "push": "Send a server new results, or a job's recording.",
        "import": "Merge other databases' results into this one.",
    },
    "Keep the database": {
        "runs": "List runs, and retract one that should not count.",
        "prune": "Drop the samples of stale and superseded trials.",
        "backup": "Write everything to one SQLite file.",
        "restore": "Load a backup into an empty database.",
    },
}
_TEXT = ("note", "reason", "name", "release", "rollback", "device")  # arguments that never name a file


class Commands(TyperGroup):
    """Contexts and commands are `Any`, because Typer's releases take them from different packages."""

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if command := super().get_command(ctx, cmd_name):
            _adapt(command)
        return command

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        listed = {name for rows in TASKS.values() for name in rows}
        other = {
            name: as_typed(inspect.cleandoc(command.help or "").partition("\n\n")[0])
            for name, command in self.commands.items()
            if name not in listed and not command.hidden
        }
        width = max(map(len, self.commands))
        for task, rows in (TASKS | {"Other": other}).items():
            if rows:
                with formatter.section(task):
                    formatter.write_dl([(name.ljust(width), summary) for name, summary in rows.items()])


def _adapt(command: Any) -> None:
    """Puts the typed name in a command's help, and has its text arguments decoded."""
    for part in (command, *command.params):
        for field in ("help", "epilog"):
            if text := getattr(part, field, None):
                setattr(part, field, as_typed(text))
    for param in command.params:
        if param.name in _TEXT and param.callback is None and command.name != "kernels":  # its NAME may be a file
            param.callback = lambda context, param, value: as_text(value) if isinstance(value, str) else value
    for subcommand in getattr(command, "commands", {}).values():
        _adapt(subcommand)
