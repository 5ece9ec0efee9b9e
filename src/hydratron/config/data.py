"""The `data` section: where the corpus is and how it is cut into rows."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from hydratron.config.section import Section
from hydratron.errors import UserError

SourceKind = Literal["demo", "falcon", "text", "tokens", "chat"]

# The name of the only source of a corpus that is no blend. A blend continues such a run under this name.
MAIN_SOURCE = "main"

# The options that each kind honours. Any other is refused.
_OPTIONS = {
    "demo": (),
    "falcon": ("path", "val_path", "root", "field"),
    "text": ("path", "val_path", "val_fraction", "field"),
    "tokens": ("path", "val_path", "val_fraction"),
    "chat": ("path", "val_path", "val_fraction", "field", "too_long", "ignore_keys"),
    "blend": (),
}
_PATHS = ("path", "val_path", "root")
_WINDOW = 4


def is_url(path: str) -> bool:
    return "://" in path


def redact(text: str) -> str:
    """Remove the user, password and query from every URL in `text`: each can hold a credential."""
    # The first form is a password with a slash in it, as AWS keys have; a port is digits only.
    text = re.sub(r"(?<=://)(?:[^/\s:@\[]*:(?!\d*/)[^\s@]*@)?(?:[^/\s]*@)?", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*[^\s'\":,.]", r"\1", text)


def local_path(path: str, name: str) -> Path:
    """For what is written, locked or mapped. `Path` would take s3://bucket for the folder `s3:`."""
    if is_url(path):
        raise UserError(f"{name} must be a path on this machine or a mounted file system, not {redact(path)}")
    return Path(path).expanduser()


def _absolute(path: str) -> str:
    return path if is_url(path) else str(Path(path).expanduser().absolute())


class _Files(Section):
    """What a whole corpus and one source of a blend have in common."""

    kind: str
    path: str | None = None  # a file, folder, glob or URL; for falcon, the meta JSON
    val_path: str | None = None
    val_fraction: float | None = Field(None, ge=0, le=0.5)  # held out without val_path; unset is 0.01
    root: str | None = None  # falcon: what the listed names are relative to
    field: str | None = None  # the JSON key or Parquet column; unset is `text`, else `content`
    too_long: Literal["drop", "truncate", "error"] | None = None  # chat: longer than a row; unset is error
    ignore_keys: list[str] | None = None  # chat: keys of records and messages to train without

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        allowed = _OPTIONS[self.kind]
        for option in (*_PATHS, "val_fraction", "field", "too_long", "ignore_keys"):
            value = getattr(self, option)
            if value == "":
                raise ValueError(f"`{option}` is empty. Give it a value, or set it to null.")
            if value is not None and option not in allowed:
                kinds = " or ".join(kind for kind, options in _OPTIONS.items() if option in options)
                fix = "Set it on one of data.sources" if self.kind == "blend" else f"Choose data={kinds}"
                raise ValueError(f"{self.kind} data takes no `{option}`. {fix}, or remove it.")
        if "path" in allowed and self.path is None:
            what = "its meta JSON" if self.kind == "falcon" else "a file, folder, glob or URL"
            raise ValueError(f"{self.kind} data needs a `path` (data.path=...): set it to {what}.")
        if self.val_path is not None and self.val_fraction is not None:
            raise ValueError("`val_path` and `val_fraction` both choose the validation set. Remove one.")
        return self

    def _absolute_paths(self, *options: str) -> dict[str, Any]:
        return {name: _absolute(path) for name in options if (path := getattr(self, name)) is not None}


class SourceConfig(_Files):
    """One source of a blend."""

    kind: SourceKind
    weight: float = Field(1.0, ge=0)  # its share of the rows, relative to the others; 0 pauses it


class DataConfig(_Files):
    kind: SourceKind | Literal["blend"] = "demo"
    sources: dict[str, SourceConfig] = Field(default_factory=dict)
    tokenizer: str | None = None  # a hub id, a folder or "demo"; unset is the model's
    chat_template: str | None = Field(None, min_length=1)  # a Jinja file, or the tokenizer to take it from
    separator: str | None = Field(None, min_length=1)  # the token after each document; unset is end-of-text
    isolate_documents: bool = False  # no attention across documents; conversations never have any
    seq_len: int | None = Field(None, ge=2)  # unset is the rows' own length, else 2048
    shuffle: bool = True
    window: int = Field(_WINDOW, ge=1)  # how many shards have their rows shuffled together
    workers: int | None = Field(None, ge=1)  # shards converted at a time; unset follows the cores
    cache_dir: str | None = None  # unset is $HYDRATRON_CACHE, else $XDG_CACHE_HOME/hydratron

    @model_validator(mode="after")
    def _check_corpus(self) -> Self:
        if self.kind != "blend" and self.sources:
            raise ValueError(f"{self.kind} data takes no `sources`. Choose data=blend, or remove them.")
        if self.kind == "blend" and not any(source.weight for source in self.sources.values()):
            raise ValueError(
                "data=blend needs a source with a weight above 0. "
                "Add one: '+data.sources.web={kind: text, path: web/, weight: 1}'"
            )
        if self.chat_template and "chat" not in (self.kind, *(each.kind for each in self.sources.values())):
            raise ValueError("`chat_template` is for conversations. Choose data=chat, or remove it.")
        if self.kind == "chat" and self.window != _WINDOW:
            raise ValueError("chat data takes no `window`, as all its rows are shuffled together. Remove it.")
        if self.cache_dir is not None and is_url(self.cache_dir):
            raise ValueError("data.cache_dir is memory-mapped, so it cannot be a URL. Name a folder.")
        return self

    def named_sources(self) -> dict[str, SourceConfig]:
        """The sources in order of name. A corpus that is no blend has one."""
        if self.kind == "blend":
            return dict(sorted(self.sources.items()))
        return {MAIN_SOURCE: SourceConfig(**self.model_dump(include=set(_Files.model_fields)))}

    def absolute(self) -> Self:
        """The same config with local paths made absolute, so that it means the same from any folder."""
        update = self._absolute_paths(*_PATHS, "cache_dir")
        if self.tokenizer not in (None, "demo") and Path(str(self.tokenizer)).expanduser().is_dir():
            update |= self._absolute_paths("tokenizer")
        if self.chat_template and Path(self.chat_template).expanduser().exists():
            update |= self._absolute_paths("chat_template")
        update["sources"] = {
            name: source.model_copy(update=source._absolute_paths(*_PATHS))
            for name, source in self.sources.items()
        }
        return self.model_copy(update=update)
