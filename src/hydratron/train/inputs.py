"""The model's description, the tokenizer and the corpus, each of which depends on the others."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydratron.checkpoint.model_files import saved_backend, saved_model
from hydratron.config.schema import Config
from hydratron.data import Corpus
from hydratron.data.stream.blend import Position
from hydratron.errors import UserError
from hydratron.model.description import Description, customised, describe
from hydratron.model.overrides import TRAINED_LENGTH
from hydratron.model.pretrained.hub import Download, Fetch, fetch
from hydratron.run.checkpoints import MODEL_FILES, list_checkpoints, read_state
from hydratron.run.folder import RunFolder, find_checkpoint
from hydratron.train.legacy import keeps_legacy_model
from hydratron.train.tokenizer_choice import choose_tokenizer, token_ids


@dataclass(frozen=True)
class RunInputs:
    """The model and its tokenizer."""

    model: Description
    source: Path | None  # the folder of a transformers model, if its generation config still applies
    tokenizer: Any
    folder: Path | None  # the same folder in any case

    def open_corpus(self, cfg: Config, position: Position | None = None) -> Corpus:
        vocab = self.model.arch.vocab
        corpus = Corpus(
            cfg.data, tokenizer=self.tokenizer, vocab_size=vocab, seed=cfg.seed, position=position
        )
        try:
            self.check_length(corpus.seq_len)
        except UserError:
            corpus.close()
            raise
        return corpus

    def check_length(self, seq_len: int) -> None:
        if (limit := self.model.arch.position_limit) and seq_len > limit:
            raise UserError(
                f"rows of {seq_len} tokens exceed the model's {limit} learned positions; "
                f"set data.seq_len={limit} or less"
            )


def model_download(cfg: Config) -> Download:
    return Download("model.path", str(cfg.model.path), cfg.model.revision)


def model_folder(cfg: Config, run_dir: Path | None = None, fetch: Fetch = fetch) -> Path | None:
    """Where a transformers model's config and tokenizer are. Checkpoints copy them, in case they go away."""
    if cfg.model.path is None:
        return None
    try:
        return fetch(model_download(cfg))
    except UserError:
        if run_dir and (checkpoints := list_checkpoints(RunFolder(run_dir).checkpoints)):
            return checkpoints[0] / MODEL_FILES
        raise


def find_inputs(
    cfg: Config, source: Path | None, checkpoint: Path | None = None, fetch: Fetch = fetch
) -> RunInputs:
    """`checkpoint` is the run's own, if it goes on from one."""
    parent = None if checkpoint else _parent(cfg)
    tokenizer = choose_tokenizer(cfg, source, checkpoint, parent, fetch)
    ids = max(tokenizer.get_vocab().values()) + 1 if tokenizer else 0
    vocab = cfg.model.vocab_size
    if source is None:
        vocab = vocab or ids or cfg.model.config.get("vocab_size")
    special_ids = token_ids(cfg, source, tokenizer)
    if checkpoint and keeps_legacy_model(read_state(checkpoint), cfg):
        model = saved_model(checkpoint)
    else:
        asked, earlier = cfg.model, checkpoint or parent
        if earlier and asked.backend == "auto" and saved_backend(earlier) == "transformers":
            asked = asked.model_copy(update={"backend": "transformers"})  # even if native layers exist by now
        model = describe(asked, source, vocab, special_ids, _trained_length(earlier))
    if ids > model.arch.vocab:
        fix = "use the model's own tokenizer" if cfg.model.pretrained else f"set model.vocab_size={ids}"
        raise UserError(f"the tokenizer has {ids} ids, but the model only {model.arch.vocab}; {fix}")
    return RunInputs(customised(model, cfg.model), None if special_ids else source, tokenizer, source)


def _parent(cfg: Config) -> Path | None:
    with suppress(UserError, OSError, ValueError, KeyError):  # init_from is checked when it is loaded
        if cfg.checkpoint.init_from:
            read_state(folder := find_checkpoint(Path(cfg.checkpoint.init_from)))
            return folder
    return None


def _trained_length(checkpoint: Path | None) -> int | None:
    if checkpoint is None:
        return None
    identity = saved_model(checkpoint).identity()
    return (identity["rope"] or {}).get(TRAINED_LENGTH) or identity["max_positions"]


def identity(model: Description, cfg: Config) -> dict[str, Any]:
    """All that decides what the weights mean."""
    return model.identity() | {"model": {name: cfg.stored()["model"][name] for name in cfg.model.sublayers}}


def saved_identity(checkpoint: Path) -> dict[str, Any]:
    return identity(saved_model(checkpoint), Config.model_validate(read_state(checkpoint)["config"]))
