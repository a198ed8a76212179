"""Resolves command-line filters and config text to stored studies and configs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fusetune.store.filters import means
from fusetune_core.errors import InputError, unknown
from fusetune_core.records import Study
from fusetune_core.types import Config, Problem, spell

if TYPE_CHECKING:
    from fusetune.store import Catalog, Filter, StudyRow


def checked(catalog: Catalog, where: Filter, options: Sequence[str] = ()) -> Filter:
    """`where` with its names as they are stored. One that matches nothing is refused, with the nearest suggested.

    `options` are the command's own flags, which an unknown axis may be a slip for.
    """
    wanted, where = where, type(where)()
    if wanted.kernel:
        kernels = {name.lower().replace("-", "_"): name for name in catalog.facets().kernels}
        kernel = wanted.kernel if wanted.kernel in kernels.values() else wanted.kernel.strip().lower().replace("-", "_")
        if kernel not in (*kernels, *kernels.values()):
            raise unknown("kernel", wanted.kernel, kernels.values())
        where = replace(where, kernel=kernels.get(kernel, kernel))
    for field in ("device", "environment"):
        if given := getattr(wanted, field):
            known = getattr(catalog.facets(where), f"{field}s")
            where = replace(where, **{field: given})
            if not catalog.find(where):
                raise unknown(field, given, [f"{each} [{id_}]" for id_, each in known.items()])
    axes = {}
    for flag, values in wanted.axes.items():
        facets = catalog.facets(where)
        name = {name.lower(): name for name in facets.values}.get(flag.lower())
        if name is None:
            flags = [f"--{name.replace('_', '-')}" for name in facets.values]
            raise unknown("axis or option", f"--{flag.replace('_', '-')}", [*flags, *options])
        for given in values:
            if not any(means(given, value) for value in facets.values[name]) and name in facets.axes:
                facets.axes[name].parse(given)
        axes[name] = values
    return replace(where, axes=axes, state=wanted.state)


def one_study(catalog: Catalog, where: Filter, *, any_device: bool = False) -> StudyRow:
    """The one study that `where` means. Axes left out take their defaults if that settles it, as in `tune run`."""
    rows = catalog.find(where)
    if not rows:
        raise InputError("no measured problem matches that. `tune show` lists them")
    return _only(rows, where.axes, any_device)


def unmeasured_study(catalog: Catalog, where: Filter) -> Study:
    """A study like the stored ones, but with the sizes that `where` gives."""
    axes = catalog.facets(replace(where, axes={})).axes
    given = {name: values for name, values in where.axes.items() if name in axes and axes[name].role == "size"}
    if any(len(values) > 1 for values in given.values()):
        raise InputError("give each size one value")
    sizes = {name: axes[name].parse(values[0]) for name, values in given.items()}
    others = {name: values for name, values in where.axes.items() if name not in sizes}
    resized = []
    for row in catalog.find(replace(where, axes=others)):
        p = row.study.problem
        if sizes.keys() <= dict(p.sizes).keys():
            problem = Problem.of(p.kernel, p.pass_, p.dtype, dict(p.sizes) | sizes, dict(p.options))
            resized.append(replace(row, study=replace(row.study, problem=problem)))
    if not resized:
        raise InputError("nothing was measured with those options at any size, so a job runs the kernel's default")
    return _only(resized, where.axes, any_device=False).study


def _only(rows: Sequence[StudyRow], given: Mapping[str, object], any_device: bool) -> StudyRow:
    rows = [row for row in rows if not row.stale] or rows
    _one("--kernel", (row.study.problem.kernel for row in rows))
    if not any_device:
        _one("--device", (f"{row.study.device} [{row.device_id}]" for row in rows))
    own = {axis.name: axis.default for axis in rows[0].study.axes}
    for name, default in {**own, **rows[0].defaults, **own}.items():
        if name not in given:
            rows = [row for row in rows if row.value(name) == default] or rows
    for name in dict.fromkeys(name for row in rows for name in row.study.problem.axes):
        _one(f"--{name.replace('_', '-')}", (spell(row.value(name)) for row in rows))
    return max(rows, key=lambda row: (row.decision is not None, row.seen))


def _one(flag: str, values: Iterable[str]) -> None:
    if len(found := list(dict.fromkeys(values))) > 1:
        listed = ", ".join(found[:12]) + (", …" if len(found) > 12 else "")
        raise InputError(f"that matches several problems. Choose one with {flag}: {listed}")


def parse_config(text: str, studies: Iterable[Study]) -> Config:
    """A config in the space of one of these studies, as `tune show` prints it.

    That is `triton block=64 warps=4`, or `default`, or just the parameters that differ from the default.
    """
    studies = list(studies)
    implementation, *words = re.split(r"[\s,]+", re.sub(r"\s*=\s*", "=", text.strip(" ,\t\r\n")))
    base: dict[str, str] = {}
    named = {name.lower() for study in studies for name in study.spaces}
    if studies and ("=" in implementation or (implementation.lower() == "default" and "default" not in named)):
        default, *others = {study.default for study in studies}
        if others:
            raise InputError("these problems have different defaults: write the whole config, as `tune explain` does")
        words = [implementation] * ("=" in implementation) + words
        implementation, base = default.implementation, {name.lower(): spell(value) for name, value in default.values}
    if not all("=" in word for word in words) or "=" in implementation:
        raise InputError(f"write a config as `implementation name=value ...`, not {text!r:.100}")
    pairs = {name.lower(): value for name, _, value in (word.partition("=") for word in words)}
    if len(pairs) < len(words):
        raise InputError(f"{text!r:.100} gives a parameter twice")
    errors = []
    for spaces in {id(study.spaces): study.spaces for study in studies}.values():
        try:
            return _in_space(implementation, base | pairs, spaces)
        except InputError as error:
            errors.append(error)
    raise errors[0] if errors else InputError("no measured problem matches that. `tune show` lists them")


def _in_space(given: str, pairs: Mapping[str, str], spaces: Mapping[str, Mapping[str, Sequence[Any]]]) -> Config:
    implementation = next((name for name in spaces if name.lower() == given.lower()), None)
    if implementation is None:
        raise unknown("implementation", given, spaces)
    space, params = spaces[implementation], {}
    if extra := sorted(pairs.keys() - {name.lower() for name in space}):
        raise unknown(f"{implementation} parameter", extra[0], space)
    for name, values in space.items():
        text = pairs.get(name.lower())
        found = list(values) if text is None else [value for value in values if means(text, value)][:1]
        if text is not None and not found:
            raise unknown(name, text, map(spell, values))
        if len(found) != 1:
            raise InputError(f"the config needs a value for {name}: {', '.join(map(spell, values))}")
        params[name] = found[0]
    return Config.of(implementation, params)
