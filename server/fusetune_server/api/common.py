"""Parameters and answers that several routes share."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from fusetune.store import MAX_PAGE, STATES, Filter, Page
from fusetune_core.errors import InputError

T = TypeVar("T")
Json = dict[str, Any]

CSV: dict[int | str, Json] = {200: {"content": {"text/csv": {"schema": {"type": "string"}}}}}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Failure(BaseModel):
    detail: str


class Paging(BaseModel):
    offset: int
    limit: int

    def of(self, items: Any, convert: Callable[[Any], Json] = lambda item: item.to_json()) -> Page[Json]:
        """A page of a whole sequence, or one that the store has already cut, as JSON."""
        page = items if isinstance(items, Page) else Page.of(items, self.offset, self.limit)
        return Page([convert(item) for item in page.items], page.total, page.offset, page.limit)


async def _paging(
    offset: Annotated[int, Query(ge=0, lt=2**31)] = 0, limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100
) -> Paging:
    return Paging(offset=offset, limit=limit)


Named = Annotated[str, Query(max_length=200, description="An id, or any part of the name.")]
Axes = Annotated[
    list[Annotated[str, Field(max_length=1000)]],
    Query(default_factory=list, max_length=32, description="`NAME=VALUE[,VALUE...]`, once for each axis."),
]


def axis_values(given: Iterable[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for each in given:
        name, _, values = each.partition("=")
        if not (name and values):
            raise InputError(f"an axis filter is NAME=VALUE[,VALUE...], not {each!r:.80}")
        axes.setdefault(name.strip(), []).extend(values.split(","))
    return axes


async def _filter(
    axis: Axes,
    kernel: Annotated[str, Query(max_length=200)] = "",
    device: Named = "",
    environment: Named = "",
    state: Annotated[str, Query(json_schema_extra={"enum": ["", *STATES]}, description="Empty takes all.")] = "",
) -> Filter:
    return Filter(kernel, device, environment, axis_values(axis), state)


Paged = Annotated[Paging, Depends(_paging)]
Where = Annotated[Filter, Depends(_filter)]


def attachment(name: str) -> dict[str, str]:
    """`name` is ours, never a user's."""
    return {"Content-Disposition": f'attachment; filename="{name}"'}


def download(name: str, lines: Iterator[str], media_type: str) -> Response:
    """Streams many lines at a time. The first are made here, while an error can still become the answer."""
    chunks = iter(lambda: "".join(itertools.islice(lines, 2000)), "")
    content = itertools.chain([next(chunks, "")], chunks)
    return StreamingResponse(content, headers=attachment(name), media_type=media_type)


def csv_download(name: str, lines: Iterator[str]) -> Response:
    return download(name, lines, "text/csv")
