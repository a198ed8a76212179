"""Several tables in one string, as FUSETUNE_CONFIGS names them.

A comma or `os.pathsep` separates them. File names and URLs may hold both, so not every one is a separator.
"""

import os
import re
from collections.abc import Iterable

CONFIGS, ENTRIES_FROM = "FUSETUNE_CONFIGS", "FUSETUNE_ENTRIES_FROM"

_SEPARATOR = re.compile(f"[,{os.pathsep}](?!(?<=:)//)")
_HOST = re.compile(r"https?://([^/?#\s]*@)?(\[[^\]]*\]|[^/?#,:;\s]*)(?P<port>:\d+(?![^/?#,:;\s]))?", re.IGNORECASE)
_RELEASE = re.compile(r"[^?]*/api/v1/releases/[^/?]+/table")


def is_url(source: str) -> bool:
    return source.strip().lower().startswith(("http://", "https://"))


def join_sources(sources: Iterable[str]) -> str:
    """The space ends any URL, since none holds one."""
    return ", ".join(sources)


def split_sources(text: str) -> list[str]:
    """The paths and URLs in `text`, in order. Empty ones are left out."""
    if not is_url(text) and _is_file(text):
        return [text]
    sources = []
    while text := text.strip():
        end = _end_of_url(text) if is_url(text) else _end_of_path(text)
        sources.append(text[:end].strip())
        text = text[end + 1 :]
    return [source for source in sources if source]


def _is_file(path: str) -> bool:
    path = os.path.expanduser(path)
    return os.path.exists(path) and not os.path.isdir(path)  # a pipe counts


def _end_of_path(text: str) -> int:
    """The longest start of `text` that names a file, or else the shortest."""
    ends = [*(found.start() for found in _SEPARATOR.finditer(text)), len(text)]
    return next((end for end in reversed(ends) if _is_file(text[:end].strip())), ends[0])


def _end_of_url(text: str) -> int:
    """A URL ends where it could not go on, or where a space, another URL or a file that exists follows."""
    host = _HOST.match(text)
    assert host is not None
    for found in _SEPARATOR.finditer(text, host.end()):
        url, rest = text[: found.start()], text[found.end() :]
        complete = _RELEASE.fullmatch(url) or (url == host[0] and (host["port"] or found[0] != ":"))
        if complete or url[-1].isspace() or rest[:1].isspace():
            return found.start()
        if is_url(rest):
            if "://" not in url[host.end() :]:  # or else its query lists URLs
                return found.start()
        elif _is_file(rest[: _end_of_path(rest)].strip()):
            return found.start()
    return len(text)
