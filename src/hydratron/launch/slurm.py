"""Running as the tasks of a Slurm job. Submitit, an optional extra, submits and requeues it."""

import atexit
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import zlib

import psutil
from omegaconf import DictConfig

from hydratron.errors import UserError
from hydratron.system import exit_now


def started_as_rank() -> bool:
    return _has_rank() or _tasks() > 1


def export_ranks() -> None:
    """Give each of a job's tasks the variables that torchrun would. A lone task starts its own ranks."""
    if _has_rank() or _tasks() == 1:
        return
    try:
        from submitit.helpers import TorchDistributedEnvironment
    except ImportError:
        raise UserError("srun needs an extra. In Hydratron's folder: pip install '.[slurm]'") from None
    os.environ.setdefault("SUBMITIT_EXECUTOR", "slurm")  # so that it serves a plain srun too
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        # Submitit goes by the whole job, which may run several steps at once, each on some of its nodes.
        os.environ["SLURM_JOB_NODELIST"] = nodes
        step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
        os.environ.setdefault("MASTER_PORT", str(20000 + zlib.crc32(step.encode()) % 10000))
    address = os.environ.get("MASTER_ADDR")
    # Each rank picks its GPU by LOCAL_RANK, and NCCL needs to see the others.
    TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
    os.environ["MASTER_ADDR"] = address or os.environ["MASTER_ADDR"]


def check_resources(launcher: DictConfig) -> None:
    tasks, gpus = launcher.get("tasks_per_node", 1), launcher.get("gpus_per_node")
    if tasks * launcher.get("nodes", 1) > 1 and gpus and gpus != tasks:
        raise UserError(f"each task is one rank with one GPU; set hydra.launcher.tasks_per_node={gpus}")
    if tasks > 1 and launcher.get("gpus_per_task"):
        raise UserError("gpus_per_task hides a node's GPUs from each other; use hydra.launcher.gpus_per_node")
    if launcher._target_.endswith(".SlurmLauncher") and not shutil.which("sbatch"):
        raise UserError("sbatch is not on the PATH; submit from a Slurm login node, or drop hydra/launcher")


def requeue_if_due(reason: int) -> None:
    """For a job that has saved and stopped. Returns unless the job will run again."""
    if "SUBMITIT_FOLDER" not in os.environ or os.environ.get("RANK", "0") != "0":
        return
    from submitit import JobEnvironment
    from submitit.core.utils import UncompletedJobError

    environment = JobEnvironment()
    warning = signal.Signals[f"SIG{environment.USR_SIG}"]  # comes shortly before the time is up
    due = reason == warning
    if environment.cluster == "slurm":
        # scancel, preemption and `scontrol requeue` all send SIGTERM. Only Slurm can tell them apart.
        job = _describe(environment.job_id)
        if int(job.get("Restarts", 0)) > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
            sys.exit(0)  # requeued already. A result would end the wait of the command that submitted it
        preempted = job.get("PreemptTime", "None") != "None"
        due = job.get("JobState", "RUNNING") == "RUNNING" and (due or preempted)
    if due:
        try:
            signal.raise_signal(warning)  # submitit's own handler counts the timeouts, requeues and exits
        except UncompletedJobError as error:
            print(f"{error} Raise hydra.launcher.max_num_timeout.", file=sys.stderr, flush=True)


def exit_as_failed() -> None:
    """Let submitit store the result first, but do not wait for threads that wait for other ranks."""
    if "SUBMITIT_FOLDER" in os.environ:
        atexit.register(exit_now, 1)
        timer = threading.Timer(10, exit_now, [1])
        timer.daemon = True
        timer.start()


def _has_rank() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _tasks() -> int:
    if os.environ.get("SUBMITIT_EXECUTOR") == "local":
        return int(os.environ.get("SUBMITIT_LOCAL_NTASKS", 1))
    # `srun --pty` gives a shell to one task only. Jobs submitted from it have the variable, but no terminal.
    in_shell = "SLURM_PTY_PORT" in os.environ and psutil.Process().terminal()
    return 1 if in_shell else int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))  # a batch script has no step


def _describe(job_id: str) -> dict[str, str]:
    shown = subprocess.run(["scontrol", "show", "job", job_id], capture_output=True, text=True, check=False)
    return dict(re.findall(r"\b(JobState|Restarts|PreemptTime)=(\S+)", shown.stdout))
