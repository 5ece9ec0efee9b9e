"""Ending a run early: on a signal, or at a time limit."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hydratron.system import STOP_SIGNALS

TIME_LIMIT = 255  # a reason to stop, beside the signals' numbers
STUCK = 124  # an exit status, as the `timeout` command's


class StopRequest:
    """What the signals have asked of this process so far."""

    def __init__(self) -> None:
        self.reason = 0
        self.waits_for_step = False  # until training begins there is nothing to save
        self.has_ranks = False  # in a launcher, which leaves the talking to them
        self.abandoned = False  # by a Ctrl-C that does not wait
        self._interrupted = False

    def _on_signal(self, number: int, _: Any) -> None:
        self.reason = self.reason or number
        if number == signal.SIGINT:
            if self._interrupted or not self.waits_for_step:
                self.abandoned = True
                raise KeyboardInterrupt
            self._interrupted = True
            if os.environ.get("RANK", "0") == "0" and not self.has_ranks:
                with suppress(OSError):  # the same Ctrl-C ends a `tee` that reads this
                    os.write(2, b"\nfinishing the step and saving it; Ctrl-C again stops at once\n")


@contextmanager
def catching_signals() -> Iterator[StopRequest]:
    """A signal only asks to stop. Ctrl-C stops at once before the first step, and the second time."""
    request = StopRequest()
    before = {number: signal.signal(number, request._on_signal) for number in STOP_SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # a rank starts with them held back
    try:
        yield request
    except Exception:
        if request.abandoned:  # Ctrl-C strikes anywhere, so cleaning up after it may fail
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if number in mask else handler)


def reason_name(reason: int) -> str:
    if reason == TIME_LIMIT:
        return "trainer.time_limit"
    return "Ctrl-C" if reason == signal.SIGINT else signal.Signals(reason).name
