"""From Hydra's composed config to a checked `Config`."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from hydratron.config.data import local_path
from hydratron.config.keys import keys_help
from hydratron.config.schema import Config
from hydratron.errors import UserError

CONF_DIR = Path(__file__).parent.parent / "conf"
EXTRAS = {"hydra/launcher/submitit": "slurm", "hydra/sweeper/optuna": "optuna", "sweeper/sampler": "optuna"}
QUOTING = "An override is key=value, with no spaces. Quote a value with odd characters twice: key=\"'a=b'\""
_VAGUE = ("_target_", "kind", "name", "path", "dir")  # these end the keys of many programs
_OPEN_KEYS = re.compile(
    r"(callbacks|objective|optim\.(torch|rule|schedule|groups)|model\.(attention|mlp|norm)"
    r"|data(\.sources\.[^.=]+)?\.reader)(\.|=\s*\{)"
)


def register_defaults() -> None:
    """Make the schema's defaults the base of conf/config.yaml, so that every key can be overridden."""
    ConfigStore.instance().store(name="schema", node=Config().model_dump())
    OmegaConf.register_new_resolver(
        "with_home", lambda path: str(local_path(str(path), "run_dir")), replace=True
    )
    OmegaConf.register_new_resolver("keys_help", keys_help, replace=True)


def compose(overrides: Sequence[str] = (), config_dir: Path | None = None) -> Config:
    """The config that these command-line overrides give. `config_dir` is as `--config-dir`."""
    register_defaults()
    search = [f"hydra.searchpath=['file://{config_dir.absolute()}']"] if config_dir else []
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        try:
            return validate(hydra.compose("config", [*map(with_open_keys, overrides), *search]), overrides)
        except HydraException as error:
            raise UserError(explain_hydra(error)) from None


def with_open_keys(override: str) -> str:
    """Where users invent the keys, nobody should have to know whether Hydra wants a `+`."""
    bare = override.lstrip("+")
    return f"++{bare}" if _OPEN_KEYS.match(bare) else override


def validate(composed: DictConfig, overrides: Sequence[str] | None = None) -> Config:
    """`overrides` are the ones that gave `composed`, by default those of the running Hydra job."""
    overrides = as_typed(HydraConfig.get().overrides.task) if overrides is None else overrides
    try:
        values = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        cfg = Config.model_validate(values).absolute()
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    except ValidationError as error:
        raise UserError(explain(error)) from None
    cfg._overrides = tuple(overrides)
    # A preset may hold settings for choices that were not made, but what the user types must take effect.
    typed = typed_keys(overrides)
    for key, reason in cfg.optim.unused_keys().items():
        if key in typed:
            raise UserError(f"{key} {reason}")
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


def explain_hydra(error: Exception) -> str:
    if isinstance(error, OverrideParseException):
        return f"Hydra cannot read {error.override!r}. {QUOTING}"
    message = str(error)
    key = re.match(r"Could not override '([^']*)'\.\nTo append to your config use", message)
    if key and not key[1].startswith(("model.config.", "data.sources.", "hydra.")):
        return unknown_key(key[1])  # Hydra would suggest a "+", which is refused as well
    message = message.split("Config search path:")[0].strip()
    for config, extra in EXTRAS.items():
        if re.search(f"Could not (find|load|override) '[^']*{config}", message):
            return f"{message}\nIt comes with an extra. In Hydratron's folder: pip install '.[{extra}]'"
    return message


def unknown_key(key: str) -> str:
    if key == "experiment":
        return "write +experiment=NAME, and begin that file with the line `# @package _global_`"
    return f"unknown key {key}.{nearest_key(key)}"


def nearest_key(word: str) -> str:
    """A question that suggests a key, or nothing. People often leave out the section, or take another."""
    known = [name for name, _ in flatten(Config().model_dump())]
    section, _, end = word.rpartition(".")
    if same_end := [name for name in known if name.rpartition(".")[2] == end and end not in _VAGUE]:
        return f" Did you mean {' or '.join(same_end)}?"
    # Only the last parts are compared, as a shared section would make any two keys look alike.
    sections = _closest(section, {name.rpartition(".")[0] for name in known}) if section else []
    siblings = [name for name in known if not section or name.rpartition(".")[0] in sections]
    ends = {name.rpartition(".")[2]: name for name in siblings}
    return "".join(f" Did you mean {ends[match]}?" for match in _closest(end, ends))


def did_you_mean(word: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in _closest(word, known))


def _closest(word: str, known: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(word, known, n=1, cutoff=0.8)


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """For each dotted key whose value differs, "old -> new"."""
    before, after = ({key: value for key, value in flatten(each) if value != {}} for each in (old, new))
    changed = (key for key in before | after if before.get(key) != after.get(key))
    return {key: f"{before.get(key)} -> {after.get(key)}" for key in changed}
