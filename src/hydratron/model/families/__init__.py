"""One module per transformers `model_type`, each with a `FAMILY`. Adding a family is adding a module."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hydratron.errors import UserError
from hydratron.model.architecture import Architecture
from hydratron.model.naming import Naming


@dataclass(frozen=True)
class Family:
    """How one kind of transformers config becomes an architecture."""

    describe: Callable[[Any], Architecture]
    # The config fields that are honoured. Any other field of the family must keep its default.
    fields: frozenset[str]
    naming: Naming
    # Fields that say nothing about the language model.
    irrelevant: frozenset[str] = frozenset()


def family_of(model_type: Any) -> Family:
    known = [module.name for module in pkgutil.iter_modules(__path__)]
    if model_type not in known:
        raise UserError(f"the architecture {model_type!r} is not supported; these are: {', '.join(known)}")
    return importlib.import_module(f"{__name__}.{model_type}").FAMILY
