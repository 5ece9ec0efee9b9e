"""What a saved position records of its source, and which changes a run can go on after."""

import logging
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from hydratron.data.cache.entry import Entry
from hydratron.data.cache.storage import key_of
from hydratron.data.shard import Shard
from hydratron.data.source import Source
from hydratron.data.stream.fingerprint import culprit, probe, relative_names, seal
from hydratron.errors import UserError

log = logging.getLogger(__name__)

RESUME_FIX = "Restore that to continue this run, or start a new one in another run_dir."
_PROBED = 32  # how many shards a state takes samples of, on either side of its position


class Consumed(NamedTuple):
    """Which shards a run has trained on, and which come next."""

    entries: list[Entry]  # of the window that is being read
    coming: list[Shard]  # in this epoch, from that window on
    used: list[Shard]  # ever trained on


class Fingerprint:
    """What a saved position records of its source, to notice changes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._probes: dict[str, str] = {}

    @cached_property
    def _names(self) -> dict[str, str]:
        """Each shard's name in the state, by its URL."""
        shards = self._source.train
        return dict(zip((shard.url for shard in shards), relative_names(shards), strict=True))

    @cached_property
    def of_settings(self) -> dict[str, Any]:
        source = self._source
        return {
            "legacy": source.legacy,
            "files": len(source.train),
            "sizes": self._sizes(source.train),
            "order": key_of([self._names[shard.url] for shard in source.train])[:16],
            "held_out": source.held_out,
            "field": source.field,
            "ignore_keys": sorted(source.cfg.ignore_keys) if source.cfg.ignore_keys else None,
            "tokenizer": source.tokenizer and source.tokenizer.vocabulary,
            "prefix": source.tokenizer.prefix if source.tokenizer else [],
            "template": source.template and key_of(source.template.source, source.template.variables)[:16],
            "too_long": source.too_long,
        }

    def of_content(self, progress: Consumed) -> dict[str, str | None]:
        """Samples and the window's tokens give away a change that kept the size."""
        own_files = [shard for shard in self._source.validation if shard.part is None]
        digests = self._probe(own_files[:_PROBED])
        return {
            "tokens": seal((self._names[entry.shard.url], entry.digest) for entry in progress.entries),
            "samples": self._samples(progress.coming[:_PROBED]),
            "used_sizes": self._sizes(progress.used),
            "used_samples": self._samples(progress.used[-_PROBED:]),
            "validation": key_of([shard.size for shard in own_files], digests)[:16],
        }

    def check_settings(self, saved: dict[str, Any]) -> None:
        now = self.of_settings
        if now["files"] != saved["files"]:
            new = culprit(saved["sizes"], now["sizes"], self._names.values())
            added = f" ({new} is new)" if new else ""
            raise self._refusal(f"it had {saved['files']} training files and has {now['files']}{added}")
        causes = {
            "order": "its files have other names, or are listed in another order",
            "held_out": "another part is held out (data.val_path, data.val_fraction, or the last files)",
            "tokenizer": "the tokenizer (data.tokenizer) or data.separator is another one",
            "prefix": "the tokenizer (data.tokenizer) begins a text with other tokens",
            "template": "the chat template (data.chat_template) is another one",
        } | {
            key: f"data.{key} was {saved[key]} and is {now[key]}"
            for key in ("field", "ignore_keys", "too_long")
        }
        for name, cause in causes.items():
            if now[name] != saved[name]:
                raise self._refusal(cause)

    def check_content(self, saved: dict[str, Any], progress: Consumed, exact: bool) -> None:
        """A file that was never trained on may change: that is how a bad one is repaired."""
        now: dict[str, Any] = self.of_settings | self.of_content(progress)

        def change(kind: str) -> tuple[str | None, str] | None:
            if not (now[kind] and saved[kind]) or now[kind] == saved[kind]:
                return None
            name = culprit(saved[kind], now[kind], self._names.values())
            if kind.endswith("sizes"):
                return name, f"{name} has another size" if name else "several files have other sizes"
            return name, f"the content of {name or 'several files'} is different"

        anywhere = change("sizes") or change("samples")
        if used := change("used_sizes") or ((anywhere or exact) and change("used_samples")):
            raise self._refusal(used[1])
        if read := change("tokens"):
            raise self._refusal(f"{read[1]}, or the tokenizer reads it differently")
        if exact and saved["validation"] not in (None, now["validation"]):
            raise self._refusal("its validation files are different")
        if anywhere:
            name, cause = anywhere
            trained_on = {self._names[shard.url] for shard in progress.used}
            # Format 1 recorded nothing of the used files alone, so only one file's change can be placed.
            unplaced = name is None and (saved["used_sizes"] is None or len(trained_on) == len(self._names))
            if exact or unplaced or name in trained_on:
                raise self._refusal(cause)
            log.warning(
                "In %s, %s. The run has not trained on that yet, so it goes on.", self._source.label, cause
            )

    def _sizes(self, shards: Iterable[Shard]) -> str:
        return seal((self._names[shard.url], shard.size) for shard in shards)

    def _samples(self, shards: list[Shard]) -> str | None:
        if (digests := self._probe(shards)) is None:
            return None
        return seal(
            {self._names[shard.url]: each for shard, each in zip(shards, digests, strict=True)}.items()
        )

    def _probe(self, shards: list[Shard]) -> list[str] | None:
        if any(shard.remote for shard in shards):
            return None
        try:
            self._probes |= {shard.url: probe(shard) for shard in shards if shard.url not in self._probes}
        except OSError:  # a shard that went missing is reported when it is needed, not by a checkpoint
            return None
        return [self._probes[shard.url] for shard in shards]

    def _refusal(self, cause: str) -> UserError:
        return UserError(
            f"The data in {self._source.label} changed since the run began: {cause}. {RESUME_FIX}"
        )
