"""The `hydratron` command. Each subcommand is the function `run` of the module of its name in commands/."""

import argparse
import importlib
import logging
import os
import re
import sys
from pathlib import Path
from typing import Any

from hydratron import __version__
from hydratron.cli import app
from hydratron.config.data import local_path

HYDRA_COMMANDS = {
    "train": "train a model, as train.py does",
    "plan": "show a job's size and memory, and with --gpu the layouts that fit",
    "prepare": "convert the corpus before training",
}


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else None
    if command in ("-sc", "--shell-completion"):
        return _complete()
    if command in HYDRA_COMMANDS:
        del sys.argv[1]  # Hydra reads the rest
        if command == "plan":  # takes its own flags out first
            return _load(command)()
        return app.main() if command == "train" else app.run_hydra(_load(command))
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hydratron").setLevel(logging.INFO)
    with app.clean_errors():
        arguments = vars(_parser().parse_args())
        _load(arguments.pop("command"))(**arguments)


def _complete() -> None:
    """Subcommands and their flags are ours to complete, and overrides are Hydra's."""
    words = re.split(" +", os.environ.get("COMP_LINE", "").lstrip())[1:] if "query=bash" in sys.argv else []
    if not words or (len(words) > 1 and words[0] in HYDRA_COMMANDS):
        return app.main()
    (commands,) = (action.choices for action in _parser()._actions if isinstance(action.choices, dict))
    choices = list(commands) if len(words) == 1 else []
    if words[0] in commands and words[-1].startswith("-"):
        choices = list(commands[words[0]]._option_string_actions)
    print(*(choice for choice in choices if choice.startswith(words[-1])))


def _load(command: str) -> Any:
    return importlib.import_module(f"hydratron.cli.commands.{command}").run


def _path(typed: str) -> Path:
    return local_path(typed, "each file or folder of this command")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("hydratron", description="Train language models on Megatron-Core.")
    parser.add_argument("--version", action="version", version=f"hydratron {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in HYDRA_COMMANDS.items():
        commands.add_parser(name, help=f"{summary} (takes Hydra overrides)")

    export = commands.add_parser("export", help="write a Hugging Face folder")
    export.add_argument("run_dir", type=_path, help="a run, or one of its checkpoints")
    export.add_argument("out_dir", type=_path, help="a new or empty folder")
    export.add_argument(
        "--dtype", choices=["float32", "bfloat16"], help="default: float32, unless always bf16"
    )

    generate = commands.add_parser("generate", help="sample from a run")
    generate.add_argument("run_dir", type=_path, help="a run, or one of its checkpoints")
    generate.add_argument("prompt")
    generate.add_argument("--max-tokens", type=int, default=100)
    generate.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token")
    generate.add_argument("--seed", type=int, default=0)
    generate.add_argument("--raw", action="store_true", help="leave out the tokenizer's chat template")

    batch = commands.add_parser("batch", help="show the samples behind a step")
    batch.add_argument("run_dir", type=_path)
    batch.add_argument("step", type=int)
    batch.add_argument("--full", action="store_true", help="show each sample whole")

    report = commands.add_parser("report", help="write one HTML page for runs or sweeps")
    report.add_argument("run_dirs", type=_path, nargs="+", metavar="run_dir", help="a run or a sweep")
    report.add_argument(
        "-o", "--output", type=_path, help="default: report.html in the run_dir, or here if there are several"
    )

    dashboard = commands.add_parser("dashboard", help="create a wandb workspace")
    dashboard.add_argument("--project", help="default: $WANDB_PROJECT, else hydratron")
    dashboard.add_argument("--entity", help="default: $WANDB_ENTITY, else your account's")
    dashboard.add_argument("--name", default="Hydratron", help="the workspace's name")
    dashboard.add_argument("--dry-run", action="store_true", help="list the panels, and save nothing")
    return parser
