"""Name a sweep's jobs after their overrides, so that a repeated command finds each job's folder again."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping

from hydratron.config.redaction import redact
from hydratron.run.resume import is_operational
from hydratron.sweeps.folder import Record

Settings = Mapping[str, str]

LONGEST_LABEL, LONGEST_VALUE = 140, 32


def settings_of(overrides: Iterable[str]) -> dict[str, str]:
    """Without credentials, so a job stays the same job when its token is renewed."""
    pairs = (redact(override).lstrip("+").partition("=") for override in overrides)
    return {key: value for key, _, value in pairs if key != "run_dir"}


def title(settings: Settings, swept: Collection[str]) -> str:
    """What tells the job from its siblings, for wandb and the table."""
    shown = [key for key in settings if key in swept] or settings
    return " ".join(f"{key}={settings[key]}" for key in sorted(shown))


def folder_name(settings: Settings, swept: Collection[str], earlier: Iterable[Record] = ()) -> str:
    """Operational settings count only where they are swept, now or by an earlier command."""
    core = _core(settings)
    relatives = [record for record in earlier if _core(record.settings) == core]
    for record in relatives:
        if all(record.settings.get(key) == settings.get(key) for key in {*swept, *record.swept}):
            return record.folder
    varied = {*swept, *(key for record in relatives for key in record.swept)}
    named = sorted((core | {key: settings.get(key, "") for key in varied if is_operational(key)}).items())
    digest = hashlib.sha256(json.dumps(named).encode()).hexdigest()[:10]
    return f"{_label(named) or 'job'}-{digest}"


def are_siblings(one: Record, other: Record) -> bool:
    """Whether they differ only in what is swept, and so belong in one table."""
    swept = {*one.swept, *other.swept}
    first, second = (
        {k: v for k, v in _core(each.settings).items() if k not in swept} for each in (one, other)
    )
    return first == second


def _core(settings: Settings) -> dict[str, str]:
    return {key: value for key, value in settings.items() if not is_operational(key)}


def _label(settings: Iterable[tuple[str, str]]) -> str:
    """Has no "=" or ",", which Hydra would stumble over in `checkpoint.init_from=FOLDER`."""
    parts = [f"{key}-{value.rstrip('/').rpartition('/')[2][:LONGEST_VALUE]}" for key, value in settings]
    parts = [re.sub(r"[^A-Za-z0-9._-]+", "_", part).strip("._-") for part in parts]
    while len("+".join(parts)) > LONGEST_LABEL:
        parts.remove(max(parts, key=len))
    return "+".join(parts)
