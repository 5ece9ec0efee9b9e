"""What each config key means, read from the strings that follow the schema's fields."""

import ast
import inspect
import itertools
import json
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from hydratron.config.schema import Config
from hydratron.config.section import Section


class Key(NamedTuple):
    """One line of `--help`."""

    name: str
    default: str  # as it is typed
    meaning: str


def config_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[Key]:
    meanings = _meanings(section)
    for name, field in section.model_fields.items():
        default = field.get_default(call_default_factory=True)
        if isinstance(default, Section):
            yield from config_keys(type(default), f"{prefix}{name}.")
        else:
            shown = default if isinstance(default, str) else json.dumps(default)
            yield Key(prefix + (field.alias or name), shown, meanings[name])


def _meanings(section: type[Section]) -> dict[str, str]:
    """pydantic can read these too, but would do so at every start."""
    found = {}
    for each in (base for base in reversed(section.__mro__) if issubclass(base, Section)):
        body = ast.parse(inspect.getsource(each)).body[0].body  # type: ignore[attr-defined]
        for field, text in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                found[ast.unparse(field.target)] = " ".join(ast.literal_eval(text.value).split())
    return found


def keys_help() -> str:
    lines = []
    for key in config_keys():
        lines += [f"  {key.name}={key.default}", textwrap.indent(textwrap.fill(key.meaning, 94), " " * 6)]
    return "\n".join(lines).replace("`", "").replace("$", "$$")  # Hydra reads it as a template
