"""The sweeps that a Hugging Face `config.json` implies."""

from collections.abc import Iterable
from typing import Any

from fusetune.plan.grids import Found, Grid
from fusetune.plan.inputs import ModelConfig
from fusetune_core.axes import dtype_name
from fusetune_core.errors import InputError

SHORT, LONG = 128, 2048  # prompt lengths; a single token is added for decoding


def model_grids(model: ModelConfig, kernels: Iterable[Found], lengths_given: bool = False) -> list[Grid]:
    """Each kernel fixes the axes that the model decides. Inference and training are added here, for one sequence."""
    path, config = model.path, model.config
    context = config.get("max_position_embeddings") or config.get("n_positions")
    longest = min(context, LONG) if isinstance(context, int) and context > 0 else LONG
    dtype = dtype_name(config.get("dtype") or config.get("torch_dtype") or "bf16")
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
