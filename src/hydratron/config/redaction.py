"""Keep credentials out of whatever is written down, shown or uploaded."""

import re
from typing import Any

HIDDEN = "HIDDEN"
_TOKEN = r"(?:(?:api|auth|access|bearer|bot|hf|hub|wandb|github|slack|discord|telegram)_)?token"
_KEY = r"api_?key|(?:access|secret|private)_key|secret|password|passwd|credentials?|webhook(?:_url)?"
_SECRET_NAME = rf"(?i:(?:\w+_)?(?:{_KEY})|{_TOKEN})"
_QUOTED = r"""'+[^'\n]*'+|"[^"\n]*"|"""
# A number is a token's id, and no secret.
_SECRET_VALUES = (
    re.compile(rf"""(\.{_SECRET_NAME}=)(?!\d+\b)(?:{_QUOTED}[^\s'"]+)"""),
    re.compile(rf"""((?:[{{,] ?|^ +){_SECRET_NAME}: ?)(?!\d+\b)(?:{_QUOTED}[^\s,}}'"]+)""", re.MULTILINE),
)


def redact(text: str) -> str:
    """Remove the user, password and query from every URL, and the values of arguments named like secrets."""
    # The first form is a password with a slash in it, as AWS keys have; a port is digits only.
    text = re.sub(r"(?<=://)(?:[^/\s:@\[]*:(?!\d*/)[^\s@]*@)?(?:[^/\s]*@)?", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*[^\s'\":,.]", r"\1", _without_secret_values(text))


def redact_config(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: redact_config(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [redact_config(inner, name) for inner in value]
    if isinstance(value, str):
        return HIDDEN if re.fullmatch(_SECRET_NAME, name) else redact(value)
    return value


def _without_secret_values(text: str) -> str:
    for pattern in _SECRET_VALUES:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text
