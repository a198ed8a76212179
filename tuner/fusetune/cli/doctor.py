"""`tune doctor`."""

import itertools
import re

import typer

from fusetune.cli.common import Json, print_json, say
from fusetune.cli.program import as_typed, other_tune, program_name


def doctor(as_json: Json = False) -> None:
    """Say what this machine can do, and how to fix what it cannot. Exits 1 if a sweep here would fail."""
    from fusetune.doctor import Finding, examine

    fix = "type `fusetune`, which is the same program as our `tune`"
    clash = [Finding("note", "command", whose, fix)] if (whose := other_tune()) else []
    findings = []
    for found in itertools.chain(clash, examine()):
        finding = found._replace(detail=as_typed(found.detail), fix=as_typed(found.fix))
        findings.append(finding)
        if not as_json:
            subject = re.sub("^tune(?= )", program_name(), finding.subject)  # scripts match on the JSON's subject
            more = f"\nfix: {finding.fix}" if finding.fix else ""
            say(f"{finding.state:<5} {subject:<16} " + (finding.detail + more).replace("\n", "\n" + " " * 23))
    if as_json:
        print_json([finding._asdict() for finding in findings])
    if any(finding.state == "fail" for finding in findings):
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    app.command()(doctor)
