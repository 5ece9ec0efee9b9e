"""Send rows to wandb from a thread of its own, so that it can neither slow nor stop training."""

import logging
import os
import queue
import shlex
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydratron.config.redaction import redact
from hydratron.config.schema import WandbConfig
from hydratron.metrics.jsonl import Row
from hydratron.metrics.wandb_account import has_credentials, own_mode, own_project, own_settings
from hydratron.run.folder import RunFolder
from hydratron.waiting import announced

log = logging.getLogger(__name__)

UPLOAD_SECONDS = 100  # at the end of a run
LONGEST_GROUP = 128  # the server refuses more


class WandbSink:
    """One start's connection to wandb."""

    def __init__(
        self,
        cfg: WandbConfig,
        run_dir: Path,
        run_id: str,
        name: str,
        group: str | None,
        config: dict[str, Any],
    ) -> None:
        self._rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._unsent: list[Row | None] = []  # taken from the queue
        self._cfg, self._run_dir, self._name, self._exit_code = cfg, run_dir, name, 0
        self._id, self._config, self._group = run_id, config, group and group[:LONGEST_GROUP]
        self._thread = threading.Thread(target=self._work, name="wandb", daemon=True)
        if cfg.mode != "disabled":
            self._thread.start()

    def log(self, row: Row) -> None:
        if self._thread.is_alive():
            self._rows.put(row)

    def close(self, failed: bool = False) -> None:
        if self._thread.is_alive():
            self._exit_code = int(failed)
            self._rows.put(None)
            with announced("waiting for wandb to finish"):
                self._thread.join(2 if failed else UPLOAD_SECONDS + 20)
        if self._thread.is_alive() and not failed:
            self._explain_timeout(RunFolder(self._run_dir).wandb / "latest-run")

    def _work(self) -> None:
        # Twice, as a scheduler's SIGTERM also ends wandb's service, while the run still has a step to log.
        for is_last in (False, True):
            try:
                return self._send()
            except Exception as error:
                if is_last:
                    log.warning("wandb failed, and training goes on with metrics.jsonl alone: %s", error)
            finally:
                with suppress(Exception, SystemExit):
                    sys.modules["wandb"].teardown()

    def _send(self) -> None:
        if (mode := self._mode()) == "disabled":
            return
        try:
            run = self._start(mode)
        except Exception as error:
            if mode == "offline":
                raise
            log.warning("wandb cannot go online: %s", error)
            run = self._start("offline")
        # wandb drops a row whose own step number is not new, so the steps go by a key of ours.
        run.define_metric("*", step_metric="step")
        while (row := self._next_row()) is not None:
            run.log(dict(row))
            self._unsent.clear()
        try:
            run.finish(exit_code=self._exit_code)
        except TimeoutError:
            self._explain_timeout(run.settings.sync_dir)

    def _explain_timeout(self, start: Path | str) -> None:
        command = shlex.join(["wandb", "sync", "--include-online", str(start)])
        log.warning("wandb's upload timed out. To send the rest: %s", command)

    def _next_row(self) -> Row | None:
        if not self._unsent:
            self._unsent.append(self._rows.get())
        return self._unsent[0]

    def _start(self, mode: Any) -> Any:
        import wandb

        if mode == "offline":  # wandb would still send statistics of its use
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        command = " ".join(sys.argv)  # wandb records it among the run's metadata
        run = wandb.init(
            id=self._id,
            config=self._config,
            name=self._cfg.name or (not self._group and own_settings().run_name) or self._name,
            group=self._group,
            mode=mode,
            dir=self._run_dir,
            project=self._cfg.project or own_project(),
            entity=self._cfg.entity,
            resume="allow",  # offline too, or `wandb sync` would write each start over the one before
            reinit="create_new",
            settings=wandb.Settings(
                silent=True,
                console="off",
                x_disable_meta=redact(command) != command,
                finish_timeout=UPLOAD_SECONDS,
                finish_timeout_raises=True,
            ),
        )
        # One start at a time, as `wandb sync` gives up on the rest after a file that a kill cut off.
        starts = f"{shlex.quote(str(RunFolder(self._run_dir).wandb))}/offline-run-*"
        upload = f'offline. To upload: for start in {starts}; do wandb sync "$start"; done'
        log.info("wandb: %s", upload if run.offline else run.url)
        return run

    def _mode(self) -> str:
        mode = own_mode() if self._cfg.mode == "auto" else self._cfg.mode
        if mode != "online" or has_credentials():
            return mode
        if self._cfg.mode == "online":
            log.warning("wandb has no credentials, so it stays offline. `wandb login` stores them.")
        return "offline"
