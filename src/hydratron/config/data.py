"""The `data` section: where the corpus is and how it is cut into rows."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from hydratron.config.plugin import Plugin
from hydratron.config.redaction import redact
from hydratron.config.section import Section
from hydratron.errors import UserError

SourceKind = Literal["demo", "falcon", "text", "tokens", "chat"]

# The name of the only source of a corpus that is no blend. A blend continues such a run under this name.
MAIN_SOURCE = "main"

# The options that each kind honours. Any other is refused.
_OPTIONS = {
    "demo": (),
    "falcon": ("path", "val_path", "root", "field"),
    "text": ("path", "val_path", "val_fraction", "field", "reader"),
    "tokens": ("path", "val_path", "val_fraction", "reader"),
    "chat": ("path", "val_path", "val_fraction", "field", "too_long", "ignore_keys", "reader"),
    "blend": (),
}
_PATHS = ("path", "val_path", "root")
_WINDOW = 4


def is_url(path: str) -> bool:
    return "://" in path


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
    path: str | None = None
    """A file, folder, glob or URL. For `falcon` it is the meta JSON that lists the shards."""
    val_path: str | None = None
    """The validation files, of the same kind. They are never trained on, however `path` reaches them."""
    val_fraction: float | None = Field(None, ge=0, le=0.5)
    """The share that is held out when there is no `val_path`: 0.01 if unset. With 0 nothing is validated."""
    root: str | None = None
    """For `falcon`, the folder that the listed names are relative to. If unset, it is the meta JSON's."""
    field: str | None = None
    """The key or column to read. If unset, `text` or `content`, for chat `messages` or `conversations`."""
    too_long: Literal["drop", "truncate", "error"] | None = None
    """What happens to a conversation that is longer than a row: `error` (if unset), `drop` or `truncate`."""
    ignore_keys: list[str] | None = None
    """Keys of chat records and messages to train without, as in `data.ignore_keys=[label]`."""
    reader: Plugin | None = None
    """Your own function that reads a file, named by `data.reader._target_`."""

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        allowed = _OPTIONS[self.kind]
        for option in (*_PATHS, "val_fraction", "field", "too_long", "ignore_keys", "reader"):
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
    """The corpus, and how it is cut into rows."""

    kind: SourceKind | Literal["blend"] = "demo"
    """The kind of corpus. The `data` group sets it."""
    sources: dict[str, SourceConfig] = Field(default_factory=dict)
    """For `blend`, the sources by name. Each has a `kind`, a `weight` and the keys of its kind."""
    tokenizer: str | None = None
    """A hub id, a folder, or `demo`. If unset, it is the model's. Remote code is never run."""
    chat_template: str | None = Field(None, min_length=1)
    """A Jinja file, or the hub id or folder of a tokenizer that has one. If unset, it is the tokenizer's."""
    separator: str | None = Field(None, min_length=1)
    """The token that follows each document. If unset, it is the tokenizer's end-of-text token."""
    isolate_documents: bool = False
    """Whether attention stays within each document of a row. Conversations are always isolated."""
    seq_len: int | None = Field(None, ge=2)
    """The tokens in a row, which has one target fewer. If unset, it is the shards' own length, or 2048."""
    shuffle: bool = True
    """With `false`, files are read in order of name, or in the meta JSON's order."""
    window: int = Field(_WINDOW, ge=1)
    """How many shards have their rows shuffled together. Training starts once that many are converted."""
    workers: int | None = Field(None, ge=1)
    """How many shards are converted at a time. If unset, one per core, up to `window` (16 in `prepare`)."""
    cache_dir: str | None = None
    """Where tokens are cached. If unset, it is `$HYDRATRON_CACHE`, else `hydratron` in `$XDG_CACHE_HOME`."""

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
