"""One module per transformers `model_type`, each with a `FAMILY`. Adding a family is adding a module."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hydratron.model.architecture import Architecture
from hydratron.model.naming import Naming

NATIVE_TYPES = tuple(module.name for module in pkgutil.iter_modules(__path__))


@dataclass(frozen=True)
class Family:
    """How one kind of transformers config becomes an architecture."""

    describe: Callable[[Any], Architecture]
    # The config fields that are honoured. Any other field of the family must keep its default.
    fields: frozenset[str]
    naming: Naming
    # Fields that do not change what transformers computes.
    irrelevant: frozenset[str] = frozenset()
    partial_rotary: bool = False  # whether transformers honours partial_rotary_factor


def family_of(model_type: str) -> Family:
    return importlib.import_module(f"{__name__}.{model_type}").FAMILY
