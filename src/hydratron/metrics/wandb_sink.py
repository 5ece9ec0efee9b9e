"""Send rows to wandb from a thread of its own, so that it can neither slow nor stop training."""

import logging
import os
import queue
import shlex
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydratron.config.data import redact
from hydratron.config.schema import WandbConfig

log = logging.getLogger(__name__)

FINISH_SECONDS = 120


class WandbSink:
    def __init__(
        self,
        cfg: WandbConfig,
        run_dir: Path,
        run_id: str,
        name: str,
        group: str | None,
        config: dict[str, Any],
    ) -> None:
        self._rows: queue.SimpleQueue[Mapping[str, Any] | None] = queue.SimpleQueue()
        self._cfg, self._run_dir, self._exit_code = cfg, run_dir, 0
        identity = {"id": run_id, "name": cfg.name or name, "group": group, "config": config}
        self._thread = threading.Thread(target=self._work, args=(identity,), name="wandb", daemon=True)
        self._thread.start()

    def log(self, row: Mapping[str, Any]) -> None:
        if self._thread.is_alive():
            self._rows.put(row)

    def close(self, failed: bool = False) -> None:
        self._exit_code = int(failed)
        self._rows.put(None)
        self._thread.join(3 if failed else FINISH_SECONDS)
        if self._thread.is_alive() and not failed:
            log.warning("wandb has not finished uploading. To send the rest: %s", self._sync_command())

    def _work(self, identity: dict[str, Any]) -> None:
        try:
            if (mode := self._mode()) != "disabled":
                self._send(mode, identity)
        except Exception as error:
            log.warning("wandb failed, and training goes on with metrics.jsonl alone: %s", error)

    def _send(self, mode: str, identity: dict[str, Any]) -> None:
        try:
            run = self._start(mode, identity)
        except Exception as error:
            if mode == "offline":
                raise
            log.warning("wandb cannot go online: %s", error)
            run = self._start("offline", identity)
        try:
            run.define_metric("*", step_metric="step")
            while (row := self._rows.get()) is not None:
                # Online, wandb would drop the steps that a resumed run repeats if it were given their
                # number. Offline each start has its own file, and only the numbers keep those in order.
                run.log(dict(row), step=row["step"] if run.offline else None, commit=True)
        finally:
            run.finish(exit_code=self._exit_code)

    def _start(self, mode: Any, identity: dict[str, Any]) -> Any:
        import wandb

        command = " ".join(sys.argv)  # wandb records it among the run's metadata
        run = wandb.init(
            **identity,
            mode=mode,
            dir=self._run_dir,
            project=self._cfg.project or os.environ.get("WANDB_PROJECT", "hydratron"),
            entity=self._cfg.entity,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off", x_disable_meta=redact(command) != command),
        )
        log.info("wandb: %s", f"offline. To upload: {self._sync_command()}" if run.offline else run.url)
        return run

    def _mode(self) -> str:
        mode = os.environ.get("WANDB_MODE", "auto") if self._cfg.mode == "auto" else self._cfg.mode
        if mode in ("disabled", "offline"):
            return mode
        if has_credentials():
            return "online"
        if mode == "online":
            log.warning("wandb has no credentials, so it stays offline. `wandb login` stores them.")
        return "offline"

    def _sync_command(self) -> str:
        return f"wandb sync {shlex.quote(str(self._run_dir / 'wandb'))}/*run-*"


def has_credentials() -> bool:
    """Looks where `wandb login` stores them, without the prompt or the network call that it would make."""
    from wandb.sdk.lib import wbauth

    host = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    from_environment = os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE")
    return bool(from_environment or wbauth.read_netrc_auth(host=host))
