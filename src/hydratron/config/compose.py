"""From Hydra's composed config to a checked `Config`."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from hydratron.config.data import local_path
from hydratron.config.schema import Config
from hydratron.errors import UserError

CONF_DIR = Path(__file__).parent.parent / "conf"


def register_defaults() -> None:
    """Make the schema's defaults the base of conf/config.yaml, so that every key can be overridden."""
    ConfigStore.instance().store(name="schema", node=Config().model_dump())
    OmegaConf.register_new_resolver(
        "with_home", lambda path: str(local_path(str(path), "run_dir")), replace=True
    )


def compose(overrides: Sequence[str] = ()) -> Config:
    """The config that these command-line overrides give."""
    register_defaults()
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        return validate(hydra.compose("config", list(overrides)), overrides)


def validate(composed: DictConfig, overrides: Sequence[str] | None = None) -> Config:
    """`overrides` are the ones that gave `composed`, by default those of the running Hydra job."""
    overrides = HydraConfig.get().overrides.task if overrides is None else overrides
    try:
        values = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        cfg = Config.model_validate(values).absolute()
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    except ValidationError as error:
        raise UserError(explain(error)) from None
    # A preset may hold settings for choices that were not made, but what the user types must take effect.
    typed = typed_keys(overrides)
    if "optim.momentum" in typed and cfg.optim.kind != "muon":
        raise UserError("optim.momentum is Muon's; set optim.beta1, or choose optim=muon")
    if "optim.decay" in typed and cfg.optim.schedule != "wsd":
        raise UserError("optim.decay belongs to optim.schedule=wsd; did you mean optim.weight_decay?")
    if "trainer.eval_tokens" in typed:
        if "trainer.eval_batches" in typed and cfg.trainer.eval_batches != "auto":
            raise UserError(
                "trainer.eval_tokens and trainer.eval_batches both limit evaluation; give only one"
            )
        cfg = cfg.with_trainer(eval_batches="auto")
    return _with_one_length(cfg, typed)


def as_typed(overrides: Any) -> list[str]:
    """Reading Hydra's list would resolve each ${...} in it."""
    return list(map(str, OmegaConf.to_container(overrides, resolve=False) or ()))


def typed_keys(overrides: Sequence[str]) -> frozenset[str]:
    return frozenset(override.lstrip("+").split("=")[0] for override in overrides)


def _with_one_length(cfg: Config, typed: frozenset[str]) -> Config:
    """`trainer.epochs` replaces `trainer.steps`, unless only the latter is on the command line."""
    if cfg.trainer.epochs is None or "trainer.steps" not in typed:
        return cfg
    if "trainer.epochs" in typed:
        raise UserError("trainer.steps and trainer.epochs both set the run's length; give only one")
    return cfg.with_trainer(epochs=None)


def explain(error: ValidationError, prefix: str = "") -> str:
    lines = []
    for problem in error.errors():
        key = prefix + ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            lines.append(unknown_key(key))
        elif problem["type"] == "value_error":
            lines.append(problem["msg"].removeprefix("Value error, "))
        elif problem["type"] == "missing":
            lines.append(f"{key} is missing")
        else:
            lines.append(f"{key}={problem['input']!r}: {problem['msg'].replace('Input', 'it')}")
    return "\n".join(lines)


def unknown_key(key: str) -> str:
    if key == "experiment":
        return "write +experiment=NAME, and begin that file with the line `# @package _global_`"
    return f"unknown key {key}.{nearest_key(key)}"


def nearest_key(word: str) -> str:
    """A question that suggests one, or nothing. People often leave out the section."""
    known = [name for name, _ in flatten(Config().model_dump())]
    same_end = [name for name in known if name.split(".")[-1] == word.split(".")[-1]]
    return f" Did you mean {' or '.join(same_end)}?" if same_end else did_you_mean(word, known)


def did_you_mean(word: str, known: Sequence[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word, known, n=1))


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """For each dotted key whose value differs, "old -> new"."""
    before, after = dict(flatten(old)), dict(flatten(new))
    changed = (key for key in before | after if before.get(key) != after.get(key))
    return {key: f"{before.get(key)} -> {after.get(key)}" for key in changed}
