"""Runs the commands and the code in the manual, one page at a time, in an empty directory."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:^<!-- (file|not run): (.*?) -->\n+)?^```(\w*)\n((?s:.*?))^```", re.MULTILINE)


def program(page):
    """One Python program that saves, runs or executes each block in order."""
    lines = []
    for note, name, language, text in BLOCK.findall(page.read_text("utf-8")):
        if note == "file":
            lines.append(f"__import__('pathlib').Path({name!r}).write_text({text!r}, 'utf-8')")
        elif not note and language == "sh":
            lines.append(f"__import__('subprocess').run(['bash', '-euo', 'pipefail', '-c', {text!r}], check=True)")
        elif not note and language == "python":
            lines.append(text)
    return "\n".join(lines)


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """A folder in which `tune` is ours, whichever package owns that name in this environment."""
    folder = tmp_path_factory.mktemp("bin")
    (folder / "tune").symlink_to(Path(sys.executable).with_name("fusetune"))
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=lambda page: page.name)
def test_the_blocks_run(page, tmp_path, scripts):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "manual_page.py").write_text(program(page), "utf-8")
    folders = [str(scripts), str(Path(sys.executable).parent), os.environ["PATH"]]
    env = {"PATH": os.pathsep.join(folders), "TMPDIR": str(tmp_path)}
    command = [sys.executable, "manual_page.py"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text("utf-8")] == []
