"""Templates to HTML. Every value is escaped unless a template says otherwise."""

import base64
import hashlib
from functools import cache, partial
from typing import Any

import jinja2

from fusetune_core.types import spell
from fusetune_dashboards import units
from fusetune_dashboards.assets import asset


def render(template: str, context: dict[str, Any], root: str = "") -> str:
    """`root` is the path under which the pages are served. Templates and macros write links as `{{ root }}/winners`."""
    return _environment(root).get_template(f"{template}.html").render(context)


def _served(root: str, name: str) -> str:
    return f"{root}/static/{name}?v={asset(name).version}"


def _embedded(name: str) -> str:
    return f"data:{asset(name).media_type};base64,{base64.b64encode(asset(name).content).decode()}"


def _source(name: str) -> str:
    """A file's text as a browser reads it inside a page, which is also what it hashes."""
    return asset(name).content.decode().replace("\r\n", "\n")


def _script_hashes(*names: str) -> str:
    """A Content-Security-Policy source list that lets these inline scripts run, and no others."""
    digests = (hashlib.sha256(_source(name).encode()).digest() for name in names)
    return " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)


@cache
def _environment(root: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fusetune_dashboards"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    shown = (units.ago, units.bandwidth, units.count, units.duration, units.moment, units.ratio, spell)
    environment.filters |= {function.__name__: function for function in shown}
    called = (_embedded, _source, _script_hashes, units.interval)
    environment.globals |= {function.__name__.lstrip("_"): function for function in called}
    environment.globals |= {"root": root, "served": partial(_served, root)}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
