"""The program's two names. Messages are written with `tune`, and printed with the name that was typed."""

import re
import shutil
import sys
from pathlib import Path

_MENTION = r"(?:(?<=`)|(?<=as in: ))tune(?= [a-z-])"


def program_name() -> str:
    """`python -m fusetune` counts as `fusetune`, since the `tune` on the PATH may be another package's."""
    return "tune" if Path(sys.argv[0]).stem == "tune" else "fusetune"


def as_typed(message: str) -> str:
    """The message with each `tune COMMAND` under the typed name. The user's own arguments stay as they are."""
    if "tune " not in message or (name := program_name()) == "tune":
        return message
    values = (word.partition("=")[2] if word.startswith("--") else word for word in sys.argv[1:])
    kept = [re.escape(value) for value in values if re.search(_MENTION, value)]
    return re.sub("|".join([*kept, f"({_MENTION})"]), lambda found: name if found[1] else found[0], message)


def other_tune() -> str | None:
    """Says whose the `tune` on the PATH is, if it is not ours. Ray and torchtune each install one. It is never run."""
    if (path := shutil.which("tune")) is None:
        return None
    try:
        with open(path, "rb") as file:
            script = file.read(4096)
    except OSError:
        script = b""
    if re.search(rb"fusetune\.cli\b|-m fusetune\b", script):
        return None
    if package := re.search(
        rb"^\s*from (?!importlib|pkg_resources|__future__)(\w+)[\w.]* import", script, re.MULTILINE
    ):
        return f"the `tune` on the PATH is another package's ({package[1].decode()}): {path}"
    return f"the `tune` on the PATH is not fusetune's script, and may be another package's: {path}"
