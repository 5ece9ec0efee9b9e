"""Every config key with its type and default. docs/configuration.md explains them."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from hydratron.config.data import DataConfig, local_path, redact
from hydratron.config.section import Section

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


def ranks_needed(tp: int, pp: int, cp: int, ep: int) -> int:
    """Experts are spread over the ranks of a pipeline stage, however those are otherwise used."""
    return pp * math.lcm(tp * cp, ep)


class ModelConfig(Section):
    kind: Literal["preset", "hf"] = "preset"
    path: str | None = None
    pretrained: bool = False
    tokenizer: str | None = None
    vocab_size: PositiveInt | None = None
    aux_loss: NonNegativeFloat | None = None
    config: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def check_source(self) -> Self:
        if self.kind == "hf" and not self.path:
            raise ValueError("model=hf needs model.path, a hub id or a folder")
        if self.kind == "preset" and (self.path or self.pretrained):
            raise ValueError("a preset is trained from scratch; use model=hf model.path=... to load weights")
        if self.pretrained and self.vocab_size:
            raise ValueError("pretrained weights fix the vocabulary; drop model.vocab_size")
        return self


class TrainerConfig(Section):
    steps: NonNegativeInt = 1000
    epochs: PositiveFloat | None = None
    stop_at: PositiveInt | None = None
    time_limit: PositiveFloat | None = None
    global_batch: PositiveInt = 16
    micro_batch: PositiveInt | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    recompute: bool = False
    compile: bool | None = None
    log_every: PositiveInt = 10
    eval_every: PositiveInt | None = 100
    eval_tokens: PositiveInt | None = 1 << 18
    eval_batches: PositiveInt | Literal["auto"] | None = "auto"  # a number or null replaces eval_tokens
    max_nonfinite: PositiveInt = 5
    skip_spikes: Annotated[float, Field(gt=1)] | None = None

    @property
    def last_step(self) -> int:
        """Of this start."""
        return min(self.steps, self.stop_at or self.steps)

    @property
    def eval_limits(self) -> tuple[int | None, int | None]:
        """The most batches and the most tokens that an evaluation takes."""
        return (None, self.eval_tokens) if self.eval_batches == "auto" else (self.eval_batches, None)

    def steps_for(self, epoch_rows: int, rows_done: int = 0) -> int:
        """The steps that are left of `epochs`."""
        return math.ceil(((self.epochs or 0) * epoch_rows - rows_done) / self.global_batch)


class OptimConfig(Section):
    kind: Literal["adamw", "muon"] = "adamw"
    lr: NonNegativeFloat = 3e-4
    schedule: Literal["cosine", "wsd"] = "cosine"
    warmup: NonNegativeFloat = 0.05
    decay: Fraction = 0.4
    final_lr_ratio: Fraction = 0.1
    weight_decay: NonNegativeFloat = 0.1
    beta1: Decay = 0.9
    beta2: Decay = 0.95
    eps: PositiveFloat = 1e-8
    momentum: Decay = 0.95
    clip: PositiveFloat | None = 1.0

    @model_validator(mode="after")
    def check_warmup(self) -> Self:
        if self.warmup > 1 and not self.warmup.is_integer():
            raise ValueError("optim.warmup is a share of the run below 1, or a whole number of steps")
        return self


class DistributedConfig(Section):
    nproc: PositiveInt | None = None
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    vpp: PositiveInt = 1
    cp: PositiveInt = 1
    ep: PositiveInt = 1
    sequence_parallel: bool | None = None
    zero: bool = False
    overlap: bool = False
    max_restarts: NonNegativeInt = 0
    timeout: PositiveFloat = 1800

    @property
    def fewest_ranks(self) -> int:
        return ranks_needed(self.tp, self.pp, self.cp, self.ep)


class TimersConfig(Section):
    level: Literal["minimal", "phases", "detailed", "trace"] = "phases"
    sections: bool = False


class CheckpointConfig(Section):
    every: PositiveInt | None = 1000
    keep: PositiveInt | None = 3
    background: bool = True
    init_from: str | None = None

    @model_validator(mode="after")
    def check_local(self) -> Self:
        local_path(self.init_from or "", "checkpoint.init_from")
        return self


class WandbConfig(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str | None = None
    entity: str | None = None
    name: str | None = None


class Config(Section):
    run_dir: str = "outputs"
    seed: NonNegativeInt = 0
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    trainer: TrainerConfig = TrainerConfig()
    optim: OptimConfig = OptimConfig()
    distributed: DistributedConfig = DistributedConfig()
    timers: TimersConfig = TimersConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    wandb: WandbConfig = WandbConfig()

    def stored(self) -> dict[str, Any]:
        """The values to write down or upload: all of them, less any credentials in URLs."""

        def clean(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: clean(inner) for key, inner in value.items()}
            return redact(value) if isinstance(value, str) else value

        return clean(self.model_dump())

    def with_trainer(self, **changes: Any) -> Self:
        return self.model_copy(update={"trainer": self.trainer.model_copy(update=changes)})

    def absolute(self) -> Self:
        """The same config with local paths that hold from any folder."""

        def anchored(path: str | None) -> str | None:
            local = Path(path or "").expanduser()
            return str(local.resolve()) if path and local.exists() else path

        model = {"path": anchored(self.model.path), "tokenizer": anchored(self.model.tokenizer)}
        checkpoint = {"init_from": anchored(self.checkpoint.init_from)}
        return self.model_copy(
            update={
                "model": self.model.model_copy(update=model),
                "data": self.data.absolute(),
                "checkpoint": self.checkpoint.model_copy(update=checkpoint),
            }
        )
