"""Builds a Hugging Face model on the meta device, patches it, and records the kernel calls that it makes."""

import copy
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

import fusetune_kernels as fk
from fusetune_core.types import Problem


class Use(NamedTuple):
    """One way that a job calls a model: on `tokens` new tokens, after `cached` earlier ones."""

    batch: int
    tokens: int
    cached: int = 0
    training: bool = False


def build(config: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """It uses only transformers' own classes, so no code that a config names is ever run."""
    import transformers

    known = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(dict(config)))
    kinds = (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_MAPPING,
    )
    named = (getattr(transformers, str(name), None) for name in known.architectures or ())
    classes = [each for each in named if getattr(each, "config_class", None) is type(known)]
    classes += [kind[type(known)] for kind in kinds if type(known) in kind]
    chosen: Any = classes[0][0] if isinstance(classes[0], tuple) else classes[0]
    with torch.device("meta"):
        model = chosen._from_config(known, dtype=dtype)
    fk.patch_model(model, loss=True)
    return model


def calls_of(model: Any, uses: Sequence[Use], dtype: torch.dtype) -> Counter[Problem]:
    calls: Counter[Problem] = Counter()
    with warnings.catch_warnings(action="ignore"), _WithoutValues():
        for use in uses:
            model.train(use.training)
            with torch.set_grad_enabled(use.training):
                calls.update(call.problem for call in _traced(model, use, dtype))
    return calls


def _traced(model: Any, use: Use, dtype: torch.dtype) -> list[Any]:
    cache = {}
    if use.cached:
        earlier = model(**_inputs(model, use.batch, use.cached, dtype), use_cache=True) if model.can_generate() else {}
        if earlier.get("past_key_values") is None:
            return []
        cache = {"past_key_values": earlier["past_key_values"], "use_cache": True}
        if model.config.is_encoder_decoder:
            cache["encoder_outputs"] = (earlier["encoder_last_hidden_state"],)
    inputs = _inputs(model, use.batch, use.tokens, dtype)
    if "encoder_outputs" in cache:
        del inputs[model.main_input_name]
    if use.training and model.can_generate():
        inputs["labels"] = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    with fk.trace() as calls:
        outputs = model(**inputs, **cache)
        if use.training:
            loss = outputs["loss"] if "labels" in inputs else outputs[0]
            loss.backward(torch.empty_like(loss))
    return calls


def _inputs(model: Any, batch: int, tokens: int, dtype: torch.dtype) -> dict[str, Any]:
    """Text for a model that takes any, and else one image or one stretch of sound of the size in its config."""
    config, name = model.config, model.main_input_name
    ids = torch.zeros(batch, tokens, dtype=torch.long, device="meta")
    inputs = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    if name == "input_ids":
        return inputs | {name: ids}
    if name == "pixel_values":
        size = config.image_size if isinstance(config.image_size, Sequence) else [config.image_size] * 2
        shape = getattr(config, "num_channels", 3), *size
    else:
        shape = config.num_mel_bins, 2 * config.max_source_positions
    return inputs | {name: torch.empty(batch, *shape, dtype=dtype, device="meta")}


class _WithoutValues(torch.overrides.TorchFunctionMode):
    """Answers a model's questions about its meta tensors as plain text would: no padding, no packing, and no NaN."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        if isinstance(first, torch.Tensor) and first.is_meta:
            if name in ("all", "any") and len(args) == 1 and not kwargs:
                return torch.tensor(name == "all")
            if name in ("item", "__bool__", "__int__", "__index__", "__float__", "tolist"):
                return func(torch.zeros(first.shape, dtype=first.dtype))
            if name.lstrip("_") == "grouped_mm" and first.dtype != torch.bfloat16:  # its meta kernel takes only bf16
                return func(first.bfloat16(), args[1].bfloat16(), *args[2:], **(kwargs or {})).to(first.dtype)
            if name == "nonzero" and not kwargs:  # such as the experts that were chosen: one stands for all
                return torch.zeros(1, first.dim(), dtype=torch.long, device="meta")
            if name == "where" and len(args) == 1:
                return (torch.zeros(first.shape[-1], dtype=torch.long, device="meta"),) * first.dim()
        return func(*args, **(kwargs or {}))
