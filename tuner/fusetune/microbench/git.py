"""Which commit the user's code is at."""

import subprocess
from pathlib import Path

from fusetune_core.errors import InputError
from fusetune_core.records import Commit

_NOT_CODE = [f":(top,exclude)*{ending}" for ending in (".db", ".db-wal", ".db-shm", ".pyc")]


def _git(file: Path | None, *args: str) -> str:
    """Nothing if git fails, or is not installed."""
    command = ["git", "--no-optional-locks", "-C", str(file.absolute().parent if file else "."), *args]
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, text=True, errors="replace")
    except OSError:
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""


def current_commit(file: Path | None) -> Commit:
    """For the repository that holds `file`, or the working directory. It is dirty too if `file` is not tracked."""
    if not (head := _git(file, "log", "-1", "--no-show-signature", "--format=%H %ct").split()):
        return Commit()
    changed = _git(file, "status", "--porcelain", "--untracked-files=no", "--", ":/", *_NOT_CODE)
    untracked = file is not None and not _git(file, "ls-files", "--", f":(literal){file.name}")
    return Commit(head[0], _git(file, "branch", "--show-current"), bool(changed or untracked), float(head[1]))


def resolve(reference: str, file: Path | None) -> str:
    if sha := _git(file, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{reference}^{{commit}}"):
        return sha
    where = file.absolute().parent if file else Path.cwd()
    if not current_commit(file).sha:
        raise InputError(f"--against needs a git repository with a commit, and {where} is not in one")
    raise InputError(f"git knows no commit {reference!r:.80} in {where}")
