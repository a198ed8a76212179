"""A page's state, all of which is in its URL."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

from fusetune.store import Facets, Filter
from fusetune_core.errors import InputError, unknown
from fusetune_core.types import spell

T = TypeVar("T")
Context = dict[str, Any]

PAGE_SIZE = 50
MAX_CHOICES = 200  # in one axis's menu; the URL can name any value
SCOPE = ("kernel", "device", "environment")
AXIS = "axis."  # so that a kernel may have an axis called `page` or `x`


class Choice(NamedTuple):
    """A menu. Changing it clears the menu that `resets` names, or with "*" all the `scoped` ones."""

    name: str
    label: str
    options: Mapping[str, str]
    value: str
    resets: str = ""
    scoped: bool = False


@dataclass(frozen=True)
class Query:
    path: str = ""  # none in a report, whose links have nowhere to go
    values: Mapping[str, str] = field(default_factory=dict)
    anchors: Collection[str] = ()  # the studies that a report shows
    root: str = ""  # the prefix that links add to a path

    def __getitem__(self, name: str) -> str:
        return self.values.get(name, "")

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for requests that ask for the same page."""
        return self.root, self.path, *self.values.items()

    def one_of(self, name: str, known: Collection[str], default: str = "") -> str:
        if self[name] and self[name] not in known:
            raise unknown(name, self[name], known)
        return self[name] or default

    def changed(self, changes: Mapping[str, object]) -> "Query":
        merged = {**self.values, **{name: exact(value) for name, value in changes.items()}}
        return replace(self, values={name: value for name, value in merged.items() if value})

    def link(self, path: str | None = None, /, **changes: object) -> str:
        """This page with other values, or another page with only the values given."""
        if not self.path:
            return ""
        values = (self if path is None else Query()).changed(changes).values
        return self.root + (path or self.path) + f"?{urlencode(values)}" * bool(values)

    def study(self, id_: str) -> str:
        return f"#study-{id_}" if id_ in self.anchors else self.link(f"/studies/{id_}")

    @property
    def scope(self) -> dict[str, str]:
        """The values that choose problems, which follow the reader from page to page."""
        return {name: value for name, value in self.values.items() if name in SCOPE or name.startswith(AXIS)}

    @property
    def axes(self) -> dict[str, list[str]]:
        return {name.removeprefix(AXIS): [value] for name, value in self.scope.items() if name.startswith(AXIS)}

    def where(self, state: str = "") -> Filter:
        return Filter(self["kernel"], self["device"], self["environment"], self.axes, state)

    def choice(self, name: str, label: str, options: Mapping[str, object], value: str = "", **flags: Any) -> Choice:
        """A value in the URL that the menu lacks is added, so that the menu never hides a filter in force."""
        value = value or self[name]
        texts = {key: str(text) for key, text in options.items()}
        return Choice(name, label, texts | {value: texts.get(value, value)} if value else texts, value, **flags)

    def axis_choices(self, facets: Facets) -> list[Choice]:
        choices = []
        for name in dict.fromkeys((*facets.values, *self.axes)):
            values = facets.values.get(name, [])
            if len(values) > 1 or name in self.axes:
                options = {"": "all"} | {exact(value): spell(value) for value in spread(values, MAX_CHOICES)}
                choices.append(self.choice(AXIS + name, name, options, scoped=True))
        return choices

    def offset(self, name: str = "page") -> int:
        if not re.fullmatch("[1-9][0-9]{0,6}", self[name] or "1"):
            raise InputError(f"{name} must be a whole number from 1 to 9,999,999, not {self[name]!r:.50}")
        return (int(self[name] or 1) - 1) * PAGE_SIZE

    def pages(self, total: int, name: str = "page") -> Context:
        offset = min(self.offset(name), max(total - 1, 0) // PAGE_SIZE * PAGE_SIZE)
        number, last = offset // PAGE_SIZE + 1, min(offset + PAGE_SIZE, total)
        return {
            "offset": offset,
            "first": offset + 1,
            "last": last,
            "total": total,
            "previous": self.link(**{name: number - 1}) if number > 1 else "",
            "next": self.link(**{name: number + 1}) if last < total else "",
        }

    def paged(self, items: Sequence[T], name: str = "page") -> tuple[Sequence[T], Context]:
        """A page past the end gives the last one: a list can shrink while it is being read."""
        pages = self.pages(len(items), name)
        return items[pages["offset"] : pages["last"]], pages


def exact(value: object) -> str:
    """A value for a URL. Unlike `spell`, it keeps all of a float's digits."""
    return repr(value) if isinstance(value, float) else spell(value)


def spread(items: Sequence[T], limit: int) -> Sequence[T]:
    """At most `limit` items at even steps, the first and the last among them."""
    if len(items) <= limit:
        return items
    return [items[i * (len(items) - 1) // (limit - 1)] for i in range(limit)]


def same(names: Iterable[str]) -> dict[str, str]:
    """Options that read as they are spelled."""
    return {name: name for name in names}
