"""Register the callbacks through which Megatron's schedules scale the loss and synchronise ranks."""

import logging
from collections.abc import Sequence
from typing import Any

from megatron.core.distributed import finalize_model_grads
from megatron.core.utils import get_model_config

from hydratron.engine.releases import megatron_release

log = logging.getLogger(__name__)

# What a setting is taken to be when no config of the installed release has it. These are Megatron-LM's own.
DEFAULTS = {
    "overlap_grad_reduce": False,
    "overlap_param_gather": False,
    "align_grad_reduce": True,
    "align_param_gather": False,
}

_reported: set[str] = set()


def register_hooks(chunks: Sequence[Any], optimizer: Any, timers: Any = None) -> dict[str, bool]:
    """Set the callbacks on each `DistributedDataParallel` chunk, and return the settings that decided them.

    Everything is assigned and nothing wrapped, so a second call is harmless.
    """
    configs = [get_model_config(chunk) for chunk in chunks]
    settings = _read_settings([chunks[0].ddp_config, optimizer.config, configs[0]])
    overlap_grads, overlap_params = settings["overlap_grad_reduce"], settings["overlap_param_gather"]

    def per_chunk(method: str, wanted: bool) -> Any:
        methods = [getattr(chunk, method) for chunk in chunks]
        return None if not wanted else methods if len(chunks) > 1 else methods[0]

    for config in configs:
        config.timers = timers
        config.grad_scale_func = optimizer.scale_loss
        config.finalize_model_grads_func = finalize_summed_grads
        config.no_sync_func = per_chunk("no_sync", overlap_grads)
        config.grad_sync_func = per_chunk("start_grad_sync", overlap_grads and settings["align_grad_reduce"])
        config.param_sync_func = per_chunk(
            "start_param_sync", overlap_params and settings["align_param_gather"]
        )
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        part.config.timers = timers
    return settings


def finalize_summed_grads(model: Any, num_tokens: Any = None, **kwargs: Any) -> None:
    """Leave gradients as sums over tokens.

    Megatron would divide by the token count in a pass of its own, after reading it on the host. The
    optimizer divides while it clips instead.
    """
    finalize_model_grads(model, None, **kwargs)


def _read_settings(configs: Sequence[Any]) -> dict[str, bool]:
    settings, fallbacks = {}, []
    for name, default in DEFAULTS.items():
        holder = next((config for config in configs if hasattr(config, name)), None)
        settings[name] = default if holder is None else bool(getattr(holder, name))
        if holder is None:
            fallbacks.append(f"{name}={default} (default)")
        elif holder is not configs[0]:
            fallbacks.append(f"{name} from {type(holder).__name__}")
    message = f"{megatron_release()}: hook fallbacks: {', '.join(fallbacks) or 'none'}"
    if message not in _reported:
        _reported.add(message)
        log.debug(message)  # for train.log, not the console
    return settings
