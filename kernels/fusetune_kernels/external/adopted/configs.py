"""Finds the library's own `triton.Config` for a stored config, and launches it as Triton's autotuner would."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusetune_core.types import Config
from fusetune_kernels.external.adopted.naming import LAUNCH_OPTIONS, as_listed, params_of, setting_of, wrappers

Args = tuple[Any, ...]
Keywords = Mapping[str, Any]


def pruned(tuner: Any, args: Args, keywords: Keywords, extra: Sequence[Any] = ()) -> dict[Config, Any]:
    """The configs that the library allows for a launch, in its order. Its pruner is asked about `extra` ones too."""
    own = copy.copy(tuner)  # `prune_configs` reads the arguments from the tuner, which threads share
    own.configs, own.nargs = [*tuner.configs, *extra], dict(zip(tuner.arg_names, args, strict=False))
    if extra:
        own.perf_model = None  # it only saves time, by dropping the configs that it expects to be slow
    kept: dict[Config, Any] = {}
    for config in own.prune_configs(dict(keywords)) if len(own.configs) > 1 else own.configs:
        kept.setdefault(params_of(config), config)
    return kept


def expanded(tuner: Any, listed: Mapping[Config, Any], config: Config, args: Args, keywords: Keywords) -> Any:
    """One of the `listed` configs with other warps and stages, or None if the library does not allow that."""
    like = next((each for named, each in listed.items() if setting_of(named) == setting_of(config)), None)
    if like is None or set(LAUNCH_OPTIONS) & set(tuner.arg_names):
        return None
    made = copy.copy(like)
    vars(made).update({name: value for name, value in config.values if name in LAUNCH_OPTIONS})
    return pruned(tuner, args, keywords, [made]).get(as_listed(config))


def launcher(tuner: Any, config: Any) -> Callable[[Args, Keywords], Any]:
    chosen, pre_hook, names, kernel = config.all_kwargs(), config.pre_hook, tuner.arg_names, tuner.fn

    def launch(args: Args, keywords: Keywords) -> Any:
        tuner.best_config = config  # some libraries launch a second kernel with it
        if pre_hook is not None:
            pre_hook({**dict(zip(names, args, strict=False)), **keywords, **chosen})
        return kernel.run(*args, **keywords, **chosen)

    return launch


def is_interpreted(tuner: Any) -> bool:
    return any(type(each).__name__ == "InterpretedFunction" for each in wrappers(tuner))
