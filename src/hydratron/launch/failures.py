"""Turn an exception into one message for the user."""

import errno
import logging
import os
import resource
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from hydratron.config.compose import explain_hydra
from hydratron.config.plugin import passed_through_plugin
from hydratron.config.redaction import redact
from hydratron.errors import UserError, causes
from hydratron.run.job import RankFailed
from hydratron.system import exit_now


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
    elif passed_through_plugin(error) and not isinstance(error, UserError):
        message = _traceback(error)
    elif own := _from_a_resolver(error):
        message = str(own)
    elif isinstance(error, YAMLError):
        message = f"a config file is not valid YAML: {error}"
    elif isinstance(error, HydraException | OmegaConfBaseException):
        message = explain_hydra(error)
    elif isinstance(error, FileExistsError | NotADirectoryError):
        message = f"{error.filename} must be a folder, but a file is in the way; choose another name"
    elif isinstance(error, UserError | RankFailed | PermissionError):
        message = str(error)
    else:
        message = _traceback(error)
    rank = f"[rank {os.environ['RANK']}] " if "RANK" in os.environ else ""
    print(redact(f"{rank}error: {message}"), file=sys.stderr, flush=True)
    return redact(message)


def _traceback(error: Exception) -> str:
    return "".join(traceback.format_exception(error)).rstrip()


def _from_a_resolver(error: Exception) -> BaseException | None:
    wrapped = causes(error) if isinstance(error, OmegaConfBaseException) else []
    return next((each for each in wrapped if isinstance(each, UserError)), None)
