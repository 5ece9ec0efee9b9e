"""Turn an exception into one message for the user."""

import errno
import logging
import os
import re
import resource
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from hydratron.config.compose import unknown_key
from hydratron.config.data import redact
from hydratron.errors import UserError, causes
from hydratron.run.job import RankFailed
from hydratron.system import exit_now

EXTRAS = {"hydra/launcher/submitit": "slurm", "hydra/sweeper/optuna": "optuna", "sweeper/sampler": "optuna"}
QUOTING = "An override is key=value, with no spaces. Quote a value with odd characters twice: key=\"'a=b'\""


class RedactingFormatter(logging.Formatter):
    """For Hydra's own lines, which repeat each job's overrides."""

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


@contextmanager
def clean_errors() -> Iterator[None]:
    """End with one message and a non-zero status."""
    try:
        yield
    except KeyboardInterrupt:
        print("interrupted; whatever was saved before is intact", file=sys.stderr)
        exit_now(130)
    except Exception as error:
        report(error)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            exit_now(1)
        sys.exit(1)


def report(error: Exception) -> str:
    """Print the error, and return what was said about it."""
    if any(os.strerror(errno.EMFILE) in str(cause) for cause in causes(error)):
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        message = (
            f"{os.strerror(errno.EMFILE)}: this job needs more than the {limit:,} that it is allowed. "
            "Raise `ulimit -n`, or lower data.window, or join small files into larger ones."
        )
    elif own := _from_a_resolver(error):
        message = str(own)
    elif isinstance(error, OverrideParseException):
        message = f"Hydra cannot read {error.override!r}. {QUOTING}"
    elif isinstance(error, YAMLError):
        message = f"a config file is not valid YAML: {error}"
    elif isinstance(error, HydraException | OmegaConfBaseException):
        message = _hydra_message(str(error))
    elif isinstance(error, FileExistsError | NotADirectoryError):
        message = f"{error.filename} must be a folder, but a file is in the way; choose another name"
    elif isinstance(error, UserError | RankFailed | PermissionError):
        message = str(error)
    else:
        message = "".join(traceback.format_exception(error)).rstrip()
    rank = f"[rank {os.environ['RANK']}] " if "RANK" in os.environ else ""
    print(redact(f"{rank}error: {message}"), file=sys.stderr, flush=True)
    return redact(message)


def _from_a_resolver(error: Exception) -> BaseException | None:
    wrapped = causes(error) if isinstance(error, OmegaConfBaseException) else []
    return next((each for each in wrapped if isinstance(each, UserError)), None)


def _hydra_message(message: str) -> str:
    key = re.match(r"Could not override '([^']*)'\.\nTo append to your config use", message)
    if key and not key[1].startswith(("model.config.", "data.sources.", "hydra.")):
        return unknown_key(key[1])  # Hydra would suggest a "+", which is refused as well
    message = message.split("Config search path:")[0].strip()
    for config, extra in EXTRAS.items():
        if re.search(f"Could not (find|load|override) '[^']*{config}", message):
            return f"{message}\nIt comes with an extra. In Hydratron's folder: pip install '.[{extra}]'"
    return message
