"""Take a command line as people type it, which Hydra's own parser would often refuse."""

import itertools
import os
import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from hydratron.config.compose import nearest_key, with_open_keys
from hydratron.config.data import local_path
from hydratron.errors import UserError

_FLAGS = """help hydra-help version cfg resolve package run multirun shell-completion config-path config-name
config-dir experimental-rerun info"""
_FOLDER_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
_OVERRIDE = re.compile(r"[^-][^=]*=.*|~.+", re.DOTALL)
_PATH = re.compile(
    r"(\+*(?:run_dir|code\.dir|(?:data|model|checkpoint)[\w.]*\.(?:\w*path|root|cache_dir|tokenizer|chat_template"
    r"|separator|init_from)))=(.+)"
)


def for_hydra(arguments: list[str]) -> list[str]:
    """Overrides side by side, as Hydra needs them, and paths in quotes where its grammar does."""
    if "WANDB_SWEEP_ID" in os.environ:
        arguments = list(map(_from_wandb_agent, arguments))
    for flag in filter(None, (re.match(r"--([^=]+)", each) for each in arguments)):
        if not any(known.startswith(flag[1]) for known in _FLAGS.split()):
            hint = nearest_key(flag[1].replace("-", "_"))
            raise UserError(f"{flag[0]} is no flag. Settings are written key=value, without dashes.{hint}")
    overrides, flags = [], []
    for before, word in itertools.pairwise(["", *arguments]):
        if before in _FOLDER_FLAGS or not _OVERRIDE.fullmatch(word):
            flags.append(word)
        else:
            key, _, value = word.lstrip("+").partition("=")
            if key in ("hydra.run.dir", "hydra.sweep.dir"):  # run_dir is checked as Hydra resolves it
                local_path(value, key)
            quoted = _quoted(*path.groups()) if (path := _PATH.fullmatch(word)) else word
            overrides.append(with_open_keys(quoted))
    return overrides + flags


def as_overrides(words: Sequence[str]) -> list[str]:
    """The same for Python's callers, who have no flags."""
    for word in words:
        if not (isinstance(word, str) and _OVERRIDE.fullmatch(word)):
            raise UserError(
                f"{word!r} is no override. Pass each as a string of its own, as 'trainer.steps=10'."
            )
    return for_hydra(list(words))


def _from_wandb_agent(word: str) -> str:
    """The agent writes a sweep's parameters as --key=value, with Python's spelling of the value."""
    key, _, value = word.removeprefix("--").partition("=")
    if not value or key in _FLAGS.split():
        return word
    adds = key.startswith("model.config.")  # a sweep file cannot well spell a key with a plus
    return f"{'++' * adds}{key}={'null' if value == 'None' else value}"


def _quoted(key: str, value: str) -> str:
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={value}").value()
        needs_quotes = isinstance(parsed, int | float)  # a folder named 2024
    except HydraException:
        needs_quotes = "," not in value  # whether that parts a sweep's values is for the user to say
        if needs_quotes and value.startswith(("http://", "https://")):  # where `redact` takes a URL to end
            value = value.replace(" ", "%20").replace("'", "%27")
    return f"{key}={QuotedString(value, Quote.single).with_quotes() if needs_quotes else value}"
