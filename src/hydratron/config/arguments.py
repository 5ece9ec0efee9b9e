"""Take a command line as people type it, which Hydra's own parser would often refuse."""

import itertools
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from hydratron.config.compose import nearest_key
from hydratron.config.data import local_path
from hydratron.errors import UserError

_FLAGS = """help hydra-help version cfg resolve package run multirun shell-completion config-path config-name
config-dir experimental-rerun info"""
_FOLDER_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
_OVERRIDE = re.compile(r"[^-][^=]*=.*|~.+", re.DOTALL)
_PATH = re.compile(
    r"(\+*(?:run_dir|[\w.]+\.(?:\w*path|root|cache_dir|tokenizer|chat_template|separator|init_from)))=(.+)"
)


def for_hydra(arguments: list[str]) -> list[str]:
    """Overrides side by side, as Hydra needs them, and paths in quotes where its grammar does."""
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
            overrides.append(_quoted(*path.groups()) if (path := _PATH.fullmatch(word)) else word)
    return overrides + flags


def _quoted(key: str, value: str) -> str:
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={value}").value()
        needs_quotes = isinstance(parsed, int | float)  # a folder named 2024
    except HydraException:
        needs_quotes = "," not in value  # whether that parts a sweep's values is for the user to say
        if needs_quotes and value.startswith(("http://", "https://")):  # where `redact` takes a URL to end
            value = value.replace(" ", "%20").replace("'", "%27")
    return f"{key}={QuotedString(value, Quote.single).with_quotes() if needs_quotes else value}"
