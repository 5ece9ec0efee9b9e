"""Outlasts a server's passing trouble."""

import errno
import logging
import time
from collections.abc import Callable

from hydratron.errors import UserError, causes

log = logging.getLogger(__name__)


PAUSES = (0.5, 1, 2, 4, 8, 8, 8, 8)  # seconds


class Unavailable(UserError):
    """A remote file could not be read, for a reason that may pass."""


def may_pass(error: BaseException) -> bool:
    """Not a refusal, a missing file or a missing package, and not this machine's own trouble."""
    for cause in causes(error):
        if isinstance(status := getattr(cause, "status", None), int):
            return status >= 500 or status in (408, 429)
    lasting = (FileNotFoundError, PermissionError, ImportError, ValueError)
    return not isinstance(causes(error)[-1], lasting) and not is_local_trouble(error)


def is_local_trouble(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE)


def retrying[T](action: Callable[[], T]) -> T:
    for number, pause in enumerate(PAUSES):
        try:
            return action()
        except Unavailable as error:
            if number == 2:
                log.warning("%s Trying for %.0f s more.", error, sum(PAUSES[number:]))
            time.sleep(pause)
    return action()
