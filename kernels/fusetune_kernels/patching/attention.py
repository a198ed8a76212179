"""Decides which of a transformers model's attention layers can use our kernel, and switches that model over."""

import ast
import copy
import importlib
import inspect
import re
import sys
from functools import cache
from typing import Any

import torch

from fusetune_kernels.patching import source
from fusetune_kernels.patching.classes import Different, Module
from fusetune_kernels.patching.report import Patched

NAME = "fusetune_sdpa"
_EXTRAS = {
    "own mask": "makes a mask of its own",
    "softcap": "caps its scores",
    "s_aux": "has sinks",
    "position_bias": "adds a bias to its scores",
}


def swap(model: Module, report: Patched) -> None:
    """Reports under the name of the innermost `PreTrainedModel` around the layers that share a config."""
    if "transformers.modeling_utils" not in sys.modules:
        return
    from transformers import PreTrainedModel

    modules = {name: each for name, each in model.named_modules() if not isinstance(each, torch.jit.ScriptModule)}
    owners = [name for name, module in modules.items() if isinstance(module, PreTrainedModel)]
    groups: dict[int, list[str]] = {}
    for name, module in modules.items():
        if "ALL_ATTENTION_FUNCTIONS" in source.names_in(type(module).forward) and "config" in vars(module):
            groups.setdefault(id(module.config), []).append(name)
    if owners and not groups and any("Attention" in type(module).__name__ for module in modules.values()):
        report.skipped[owners[0]] = "its attention does not go through transformers' AttentionInterface"
    chosen: list[Any] = []
    for names in groups.values():
        layers: list[Any] = [modules[name] for name in names]
        owner = max((each for each in owners if all(_is_in(name, each) for name in names)), key=len, default=None)
        if owner is None or all(map(_is_chosen, layers)):
            continue
        try:
            limits = _check(layers, [module for name, module in modules.items() if _is_in(name, owner)])
        except Different as reason:
            report.skipped[owner] = str(reason)
            continue
        chosen += layers
        report[owner] = "attention"
        if limits:
            report.limits[owner] = "; ".join(limits)
    if chosen:
        from fusetune_kernels.patching.interface import Chosen

        _own_configs(model)
        for layer in chosen:
            layer._fusetune_attention = Chosen()
            layer.config._attn_implementation = {"": NAME}  # a plain name would reach its sub-configs too


def _is_chosen(layer: Any) -> bool:
    return hasattr(layer, "_fusetune_attention") and layer.config._attn_implementation == NAME


def _is_in(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def _check(layers: list[Any], around: list[Module]) -> list[str]:
    """Returns the cases that stay with the model's own attention, or raises if all do."""
    arguments = [_arguments(layer) for layer in layers]
    extras = [next((why for name, why in _EXTRAS.items() if each.get(name) is not None), None) for each in arguments]
    if all(extras):
        raise Different(f"its attention {extras[0]}")
    try:
        importlib.import_module("fusetune_kernels.patching.interface")
    except ImportError:
        raise Different("its attention needs a newer transformers") from None
    if (current := layers[0].config._attn_implementation) not in ("sdpa", NAME):
        detail = ", which can return the weights for output_attentions" if current == "eager" else ""
        raise Different(f"its attention is {current!r}{detail}; ours stands in only for 'sdpa'")
    if any(map(_asks_for_sdpa, {type(module).__module__ for module in around})):
        raise Different("its code depends on its attention being named 'sdpa'")
    limits = [f"a layer that {why} keeps its own attention" for why in dict.fromkeys(extras) if why]
    if any(isinstance(each.get("dropout"), float) and each["dropout"] > 0 for each in arguments):
        limits.append("in training it has attention dropout, so it keeps its own attention")
    return limits


def _arguments(layer: Module) -> dict[str, Any]:
    """The keywords that it gives the attention function in training, and whether it always computes the mask."""
    try:
        reading = source.Reading(layer)
    except Different:
        return {}
    nodes = (node for node in reading.reached() if isinstance(node, ast.Call))
    calls = [node for node in nodes if source.is_name(node.func, "attention_interface")]
    keywords = {each.arg: each.value for call in calls for each in call.keywords if each.arg}
    masks = [keywords.get("attention_mask"), *(each for call in calls for each in call.args[4:5])]
    computed = [
        source.assigned(each) for each in reading.tree.body if isinstance(getattr(each, "value", None), ast.Call)
    ]
    own = any(isinstance(mask, ast.Name) and mask.id in computed for mask in masks)
    return {name: reading.value(node, training=True) for name, node in keywords.items()} | {"own mask": own or None}


@cache
def _asks_for_sdpa(file: str) -> bool:
    try:
        text = inspect.getsource(sys.modules[file])
    except (KeyError, OSError, TypeError):
        return False
    return file != "transformers.modeling_utils" and bool(
        re.search(r"attn_implementation (==|!=|in|not in) .*\"sdpa\"", text)
    )


def _own_configs(model: Module) -> None:
    """Gives the model copies of its configs, which other models may share."""
    from transformers import PretrainedConfig

    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PretrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)
