"""The model's description, the tokenizer and the corpus, each of which depends on the others."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydratron.checkpoint.folder import MODEL_FILES, list_checkpoints
from hydratron.config.schema import Config
from hydratron.data import Corpus
from hydratron.errors import UserError
from hydratron.model.description import SMALL_FILES, Description, describe, fetch
from hydratron.training.tokenizer_choice import choose_tokenizer


@dataclass(frozen=True)
class Ingredients:
    model: Description
    source: Path | None  # the folder of a transformers model
    tokenizer: Any

    def open_corpus(self, cfg: Config) -> Corpus:
        corpus = Corpus(cfg.data, tokenizer=self.tokenizer, vocab_size=self.model.arch.vocab, seed=cfg.seed)
        try:
            self.check_length(corpus.seq_len)
        except UserError:
            corpus.close()
            raise
        return corpus

    def check_length(self, seq_len: int) -> None:
        arch = self.model.arch
        if seq_len > arch.max_positions and arch.rope is None:
            raise UserError(
                f"rows of {seq_len} tokens exceed the model's {arch.max_positions} learned positions; "
                f"set data.seq_len={arch.max_positions} or less"
            )


def model_folder(cfg: Config, run_dir: Path | None = None) -> Path | None:
    """Where a transformers model's config and tokenizer are. Checkpoints copy them, in case they go away."""
    if cfg.model.path is None:
        return None
    try:
        return fetch(cfg.model.path, SMALL_FILES)
    except UserError:
        if run_dir and (checkpoints := list_checkpoints(run_dir / "checkpoints")):
            return checkpoints[0] / MODEL_FILES
        raise


def gather_ingredients(cfg: Config, source: Path | None, checkpoint: Path | None = None) -> Ingredients:
    tokenizer = choose_tokenizer(cfg, source, checkpoint)
    ids = max(tokenizer.get_vocab().values()) + 1 if tokenizer else 0
    vocab = cfg.model.vocab_size
    if source is None:
        vocab = vocab or ids or cfg.model.config.get("vocab_size")
    model = describe(cfg.model, source, vocab)
    if ids > model.arch.vocab:
        fix = "use the model's own tokenizer" if cfg.model.pretrained else f"set model.vocab_size={ids}"
        raise UserError(f"the tokenizer has {ids} ids, but the model only {model.arch.vocab}; {fix}")
    if source is None:  # a preset's config should name the tokens that it is trained with
        for token in ("bos_token_id", "eos_token_id"):
            setattr(model.config, token, cfg.model.config.get(token, getattr(tokenizer, token, None)))
    return Ingredients(model, source, tokenizer)
