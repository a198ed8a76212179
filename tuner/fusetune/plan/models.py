"""The problems that a Hugging Face model has: traced from the model itself, or failing that guessed from its config."""

import importlib.util
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fusetune.plan import tracing
from fusetune.plan.grids import Found, Grid
from fusetune.plan.inputs import ModelConfig
from fusetune.plan.tracing import Use
from fusetune_core.axes import DTYPE, PASS, Axis, dtype_name
from fusetune_core.errors import InputError
from fusetune_core.types import Problem
from fusetune_kernels.runtime.devices import DTYPES

SHORT, LONG = 128, 2048  # prompt lengths; a single token is added for decoding
OF_THE_MODEL = {axis.name: axis for axis in (DTYPE, PASS, Axis("seq_len", LONG), Axis("batch", 1))}


class Untraceable(Exception):
    """The model cannot be built or run here. The message says why."""


def _usual(config: Mapping[str, Any]) -> tuple[int, str]:
    """The longest prompt to tune for, and the dtype."""
    context = config.get("max_position_embeddings") or config.get("n_positions")
    longest = min(context, LONG) if isinstance(context, int) and context > 0 else LONG
    return longest, dtype_name(config.get("dtype") or config.get("torch_dtype") or "bf16")


def model_calls(model: ModelConfig, flags: Mapping[str, Sequence[str]]) -> Counter[Problem]:
    """The patched model's calls in inference and training. The flags in OF_THE_MODEL say how it is called."""
    if importlib.util.find_spec("transformers") is None:
        raise Untraceable("transformers is not installed")
    longest, own_dtype = _usual(model.language_config)
    given: Any = {name: list(map(axis.parse, flags.get(name, ()))) for name, axis in OF_THE_MODEL.items()}
    uses = []
    for batch, pass_ in itertools.product(given["batch"] or [1], PASS.choices):
        lengths = given["seq_len"] or ([longest] if pass_ == "backward" else sorted({min(SHORT, longest), longest}))
        uses += [Use(batch, tokens, training=pass_ == "backward") for tokens in lengths]
        if pass_ == "forward" and not given["seq_len"] and longest > 1:
            uses.append(Use(batch, 1, cached=longest - 1))
    calls: Counter[Problem] = Counter()
    for dtype in (DTYPES.get(name, DTYPES["bf16"]) for name in given["dtype"] or [own_dtype]):
        try:
            calls += tracing.calls_of(tracing.build(model.config, dtype), uses, dtype)
        except Exception as error:
            known = "model_type" in model.config and not (
                isinstance(error, KeyError) and error.args == (model.config["model_type"],)
            )
            why = (
                f"{type(error).__name__}: {error}".splitlines()[0][:200]
                if known
                else "its model_type is not one that it knows"
            )
            raise Untraceable(f"transformers could not run the model on the meta device ({why})") from None
    return Counter({problem: n for problem, n in calls.items() if problem.pass_ in (given["pass"] or PASS.choices)})


def model_grids(model: ModelConfig, kernels: Iterable[Found], lengths_given: bool = False) -> list[Grid]:
    """Each kernel guesses the axes that the model decides. Inference and training are added here, for one sequence."""
    path, config = model.path, model.language_config
    longest, dtype = _usual(config)
    shared: dict[str, list[Any]] = {"dtype": [dtype], "batch": [1]}
    uses: list[dict[str, list[Any]]] = [
        {**shared, "pass": ["forward"], "seq_len": [min(SHORT, longest), longest]},
        {**shared, "pass": ["backward"], "seq_len": [longest]},
    ]
    if not lengths_given:
        uses.append({**shared, "pass": ["forward"], "seq_len": [1], "kv_len": [longest]})
    grids = []
    for found in kernels:
        names = {axis.name for axis in found.kernel.axes}
        try:
            sweeps = found.kernel.from_model(config)
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
            why = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{path} does not give the shapes of {found.kernel.name}: {why}") from None
        for use in uses:
            offered = {name: values for name, values in use.items() if name in names}
            grids += [Grid(found, {**offered, **fixed}, place=lambda: str(path)) for fixed in sweeps]
    if not grids:
        raise InputError(f"no kernel finds its shapes in {path}. Is it a Hugging Face model's config.json?")
    return grids
