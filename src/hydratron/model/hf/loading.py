"""Make transformers' module for a config, quietly and without any code from the hub."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.utils import logging

from hydratron.errors import UserError

_LAYER = re.compile(r".*?\.\d+(?=\.)")


def layer_of(tensor_name: str) -> str | None:
    """The name of the numbered module that holds it."""
    return match[0] if (match := _LAYER.match(tensor_name)) else None


def load_module(
    config: Any, tensors: dict[str, Tensor], dtype: torch.dtype, kind: Any = None, **options: Any
) -> Any:
    """It takes over the tensors that have the right dtype. `kind` is its class, by default the causal LM."""
    kind = kind or MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with quietly():  # kernels would come from the hub
        return kind.from_pretrained(
            None, config=config, state_dict=tensors, dtype=dtype, use_kernels=False, **options
        )


def new_module(config: Any, dtype: torch.dtype, kind: Any = None) -> Any:
    """With transformers' initial weights, on the default device."""
    make = kind._from_config if kind else AutoModelForCausalLM.from_config
    with quietly():
        return make(copy.deepcopy(config), dtype=dtype, attn_implementation="eager")


def skeleton(config: Any, dtype: torch.dtype, kind: Any = None) -> Any:
    """Its tensors have shapes and no memory."""
    with torch.device("meta"):
        return new_module(config, dtype, kind)


@contextmanager
def quietly() -> Iterator[None]:
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


@contextmanager
def refusing(model_type: str, failure: str) -> Iterator[None]:
    """A model's code may raise anything, and that is then a reason to refuse it."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise UserError(
            f"model_type={model_type} cannot be trained with this config: {failure} "
            f"({type(error).__name__}: {reason})"
        ) from None
