"""What a plan needs to know about a job, on a machine that may have neither its data nor its tokenizer."""

from dataclasses import dataclass

from omegaconf import DictConfig

from hydratron.config.compose import validate
from hydratron.config.data import DataConfig
from hydratron.config.schema import Config
from hydratron.data import needs_tokenizer
from hydratron.data.corpus import DEFAULT_SEQ_LEN
from hydratron.errors import UserError
from hydratron.model.description import Description
from hydratron.train.inputs import RunInputs, find_inputs, model_folder

NO_PATH = "(not given)"


@dataclass(frozen=True)
class PlanInputs:
    """A job's sizes, and the guesses that went into them."""

    cfg: Config
    model: Description
    seq_len: int
    steps: int | None  # None where only the missing data could tell
    assumptions: list[str]


def read_inputs(composed: DictConfig) -> PlanInputs:
    has_data = composed.data.kind in ("demo", "blend") or composed.data.path is not None
    if not has_data:
        composed.data.path = NO_PATH
    cfg = validate(composed)
    inputs, assumptions = _inputs(cfg, has_data)
    seq_len, epochs = cfg.data.seq_len, cfg.trainer.epochs
    steps = None if epochs else cfg.trainer.steps
    # Opening a corpus can convert shards, so it stays closed where the config says enough.
    if (epochs or not seq_len) and has_data and (inputs.tokenizer or not needs_tokenizer(cfg.data)):
        with inputs.open_corpus(cfg) as corpus:
            seq_len = corpus.seq_len
            steps = cfg.trainer.steps_for(corpus.epoch_rows()) if epochs else steps
    if not seq_len:
        seq_len = DEFAULT_SEQ_LEN
        assumptions.append(f"rows of {seq_len:,} tokens, as data.seq_len is unset and the data was not read")
    inputs.check_length(seq_len)
    if cfg.optim.torch or cfg.optim.rule:
        assumptions.append("your optimizer keeps as much state as AdamW")
    if inputs.model.backend == "transformers":
        assumptions.append(
            "transformers' layers keep the input and output of each matrix, and no attention scores"
        )
    if cfg.model.sublayers:
        assumptions.append("your sublayers keep as many activations as those that they replace")
    return PlanInputs(cfg, inputs.model, seq_len, steps, assumptions)


def _inputs(cfg: Config, has_data: bool) -> tuple[RunInputs, list[str]]:
    source, reason = model_folder(cfg), "without data.path no tokenizer is loaded"
    if has_data:
        models_own = cfg.data.tokenizer is None and needs_tokenizer(cfg.data)
        try:
            return find_inputs(cfg, source), []
        except UserError:
            if not models_own:
                raise
        reason = f"its tokenizer, {cfg.model.tokenizer}, could not be loaded"
    # Token shards need no tokenizer. An error that was the model's own is raised again here.
    shards = DataConfig(
        kind="tokens", path=NO_PATH, tokenizer=cfg.data.tokenizer, cache_dir=cfg.data.cache_dir
    )
    inputs = find_inputs(cfg.model_copy(update={"data": shards}), source)
    certain = source or inputs.tokenizer or cfg.model.vocab_size
    return inputs, [] if certain else [f"the preset's own vocabulary, as {reason}"]
