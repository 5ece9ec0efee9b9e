"""Every config key with its type, default and meaning. `--help` and docs/keys.md are made of these."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from hydratron.config.code import make_importable, source_digest
from hydratron.config.data import DataConfig, local_path
from hydratron.config.optim import OptimConfig
from hydratron.config.plugin import Plugin
from hydratron.config.redaction import redact_config
from hydratron.config.section import Patterns, Section


def ranks_needed(tp: int, pp: int, cp: int, ep: int) -> int:
    """Experts are spread over the ranks of a pipeline stage, however those are otherwise used."""
    return pp * math.lcm(tp * cp, ep)


class SublayerPlugin(Plugin):
    """The user's attention, MLP or norm."""

    layers: list[NonNegativeInt] | None = Field(None, min_length=1)  # None is all of them


class ModelConfig(Section):
    """The model, and where its first weights come from."""

    kind: Literal["preset", "hf"] = "preset"
    """Whether the model is a preset or a transformers folder. The `model` group sets it."""
    path: str | None = None
    """For `model=hf`, a hub id or a folder."""
    revision: str | None = None
    """For a hub id, a branch, a tag or a commit."""
    backend: Literal["auto", "native", "transformers"] = "auto"
    """Hydratron's own layers, or transformers' module. `auto` is `native` for the families that have it."""
    pretrained: bool = False
    """Whether the weights of `model.path` are loaded. `model=hf` turns it on."""
    tokenizer: str | None = None
    """The tokenizer for text when neither `data.tokenizer` nor the model's folder gives one."""
    vocab_size: PositiveInt | None = None
    """If unset, a preset takes its tokenizer's size, or its own when there is no tokenizer."""
    aux_loss: NonNegativeFloat | None = None
    """The weight of the experts' balancing loss. If unset, it follows the model's config."""
    router_bias_rate: NonNegativeFloat | None = None
    """How far a step moves the bias that balances DeepSeek's and GLM's experts. If unset, it is 0.001 from
    scratch and 0 for a pretrained model."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Fields of the transformers config, as in `model.config.hidden_size=256`. A new field needs a `+`."""
    freeze: Patterns = Field(default_factory=list)
    """Globs over transformers' parameter names. The parameters that match are not trained."""
    attention: SublayerPlugin | None = None
    """Your own attention, named by `model.attention._target_`. Its key `layers` lists where it goes."""
    mlp: SublayerPlugin | None = None
    """Your own MLP, named in the same way."""
    norm: SublayerPlugin | None = None
    """Your own norm, named in the same way. Without `layers` it replaces the final norm too."""

    @model_validator(mode="after")
    def check_source(self) -> Self:
        if self.kind == "hf" and not self.path:
            raise ValueError("model=hf needs model.path, a hub id or a folder")
        if self.kind == "preset" and (self.path or self.pretrained or self.revision):
            raise ValueError("a preset is trained from scratch; use model=hf model.path=... to load weights")
        if self.pretrained and self.vocab_size:
            raise ValueError("pretrained weights fix the vocabulary; drop model.vocab_size")
        return self

    @property
    def sublayers(self) -> dict[str, SublayerPlugin]:
        return {name: plugin for name in ("attention", "mlp", "norm") if (plugin := getattr(self, name))}


class ObjectiveConfig(Section):
    """What training minimises. With a `_target_`, further keys are its arguments."""

    model_config = ConfigDict(extra="allow")

    kind: Literal["lm"] = "lm"
    """The built-in objective: `lm` is next-token cross-entropy. The `objective` group sets it."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of the z-loss, which is the squared logarithm of the softmax's denominator."""
    target: str | None = Field(None, alias="_target_")
    """Your own objective, in place of the built-in one. Further `objective.*` keys are its arguments."""

    @model_validator(mode="after")
    def check_keys(self) -> Self:
        if self.model_extra and not self.target:
            raise ValueError(
                f"unknown key objective.{next(iter(self.model_extra))}. The built-in objective takes only "
                "objective.z_loss, and your own needs objective._target_."
            )
        return self

    @property
    def plugin(self) -> Plugin | None:
        own = {"_target_": self.target, **({"z_loss": self.z_loss} if self.z_loss else {})}
        return Plugin.model_validate(own | (self.model_extra or {})) if self.target else None


class TrainerConfig(Section):
    """The length of a run, its batches and its evaluations."""

    steps: NonNegativeInt = 1000
    """The length of the run and of its schedule. With 0, the initial weights are evaluated and saved."""
    epochs: PositiveFloat | None = None
    """The length in passes over the data. It replaces `trainer.steps`, unless only that one is typed."""
    stop_at: PositiveInt | None = None
    """Save and exit after this step. The schedule stays that of the whole run."""
    time_limit: PositiveFloat | None = None
    """Save and exit after this many seconds."""
    global_batch: PositiveInt = 16
    """The rows in a step, over all ranks."""
    micro_batch: PositiveInt | None = None
    """The rows that a rank computes at a time. It changes only speed and memory, and is chosen if unset."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`bf16` keeps master weights, gradients and optimizer state in fp32. `auto` takes it on GPUs that have
    it and on CPUs with AMX or AVX-512 BF16, and `fp32` elsewhere."""
    recompute: bool = False
    """Activation checkpointing: keep only each layer's input, and compute the layer again going backward."""
    compile: bool | None = None
    """Whether `torch.compile` fuses the elementwise kernels. If unset, it does on a GPU with a compiler."""
    log_every: PositiveInt = 10
    """The steps from one row of metrics to the next. Evaluated steps are logged too."""
    eval_every: PositiveInt | None = 100
    """The steps from one evaluation to the next. The last step is always evaluated."""
    eval_tokens: PositiveInt | None = 1 << 18
    """The most validation tokens that an evaluation takes, rounded up to whole rows. `null` takes all."""
    eval_batches: PositiveInt | Literal["auto"] | None = "auto"
    """A number gives that limit in global batches instead, so it follows the batch size. `null` takes all."""
    max_nonfinite: PositiveInt = 5
    """The run stops after this many updates in a row were skipped for a loss that is not finite."""
    skip_spikes: Annotated[float, Field(gt=1)] | None = None
    """Skip an update whose loss is more than this many times the running mean."""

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


class DistributedConfig(Section):
    """The ranks, and how the work is split among them."""

    nproc: PositiveInt | None = None
    """The ranks on this machine. If unset, there is one for each GPU, or one on a CPU."""
    tp: PositiveInt = 1
    """Tensor parallelism: this many ranks share the heads, the MLP's width and the vocabulary."""
    pp: PositiveInt = 1
    """Pipeline parallelism: this many stages share the layers."""
    vpp: PositiveInt = 1
    """Interleaved pipelining: each stage is cut into this many chunks."""
    cp: PositiveInt = 1
    """Context parallelism (Ulysses): this many ranks share the positions of a row."""
    ep: PositiveInt = 1
    """Expert parallelism: this many ranks share the experts."""
    sequence_parallel: bool | None = None
    """Whether the `tp` ranks also share the norms' positions. If unset, they do wherever they can."""
    zero: bool = False
    """ZeRO-1: replicas share the optimizer state and the master weights."""
    overlap: bool = False
    """Whether gradients, and with `zero` weights, are exchanged while the model computes."""
    max_restarts: NonNegativeInt = 0
    """How often the ranks are started again from the last checkpoint after a crash."""
    timeout: PositiveFloat = 1800
    """The seconds without progress after which a rank shows its stacks and ends the job."""

    @property
    def fewest_ranks(self) -> int:
        return ranks_needed(self.tp, self.pp, self.cp, self.ep)


class TimersConfig(Section):
    """How finely time is accounted for."""

    level: Literal["minimal", "phases", "detailed", "trace"] = "phases"
    """How much is timed. The `timers` group sets it."""
    sections: bool = False
    """Whether rank 0 logs a line as each phase starts and ends."""


class CheckpointConfig(Section):
    """Saving, and starting from another run."""

    every: PositiveInt | None = 1000
    """The steps from one checkpoint to the next. The last step is always saved."""
    keep: PositiveInt | None = 3
    """How many of the newest checkpoints are kept. `null` keeps all."""
    background: bool = True
    """Whether a thread writes checkpoints from a copy in host memory while training goes on."""
    init_from: str | None = None
    """A run or checkpoint whose weights this new run starts from."""

    @model_validator(mode="after")
    def check_local(self) -> Self:
        local_path(self.init_from or "", "checkpoint.init_from")
        return self


class WandbConfig(Section):
    """Where metrics are sent."""

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` is `online` if there are credentials and wandb itself is not set to `offline` or `disabled`."""
    project: str | None = None
    """If unset, it is wandb's own setting, such as `$WANDB_PROJECT`, or else `hydratron`."""
    entity: str | None = None
    """If unset, it is wandb's own setting, or else your account's."""
    name: str | None = None
    """If unset, the run is named after its overrides."""


class CodeConfig(Section):
    """Where the user's own code is."""

    dir: str | None = None
    """The folder in which each `_target_` is looked for, after Python's path. If unset, the current one."""
    digests: dict[str, str] = Field(default_factory=dict)
    """Hydratron records a digest of each `_target_`'s source here, to notice when it is edited."""


class Config(Section):
    """All settings of a run, checked and frozen."""

    run_dir: str = "outputs"
    """The run's folder, by default a new one in `outputs/`. Naming an existing one continues it."""
    seed: NonNegativeInt = 0
    """It decides the initial weights and the order of the data. Nothing else is random."""
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    trainer: TrainerConfig = TrainerConfig()
    optim: OptimConfig = OptimConfig()
    distributed: DistributedConfig = DistributedConfig()
    timers: TimersConfig = TimersConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    wandb: WandbConfig = WandbConfig()
    callbacks: dict[str, Plugin | None] = Field(default_factory=dict)
    """Your own callbacks, each named by `callbacks.NAME._target_`. Setting one to `null` turns it off."""
    code: CodeConfig = CodeConfig()

    _overrides: tuple[str, ...] = PrivateAttr(())

    @property
    def overrides(self) -> tuple[str, ...]:
        """Those that composed it. A typed value can mean more than the same value from a file."""
        return self._overrides

    def stored(self) -> dict[str, Any]:
        """The values to write down or upload: all of them, less any credentials."""
        return redact_config(self.model_dump())

    def plugins(self) -> dict[str, Plugin]:
        """Each `_target_`, by its key."""
        found = {
            **{f"model.{name}": plugin for name, plugin in self.model.sublayers.items()},
            **{f"data.sources.{name}.reader": each.reader for name, each in self.data.sources.items()},
            **{f"optim.{name}": getattr(self.optim, name) for name in ("torch", "rule", "schedule")},
            **{f"callbacks.{name}": plugin for name, plugin in self.callbacks.items()},
            "data.reader": self.data.reader,
            "objective": self.objective.plugin,
        }
        return {key: plugin for key, plugin in found.items() if isinstance(plugin, Plugin)}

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
                "code": self._located_code(),
            }
        )

    def _located_code(self) -> CodeConfig:
        if not (plugins := self.plugins()):
            return CodeConfig()
        make_importable(folder := str(local_path(self.code.dir or ".", "code.dir").resolve()))
        digests = {key: digest for key, plugin in plugins.items() if (digest := source_digest(plugin.target))}
        return CodeConfig(dir=folder, digests=digests)


def stored_config(values: dict[str, Any]) -> Config:
    """A config that a run wrote down. Keys that a later release added take their defaults."""
    cfg = Config.model_validate(values)
    for folder in (cfg.code.dir, str(Path.cwd())) if cfg.code.dir else ():  # the code may have moved
        make_importable(folder)
    return cfg
