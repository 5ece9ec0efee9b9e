"""Tab completion in a real bash, `--help`, and the suggestions for mistyped keys."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from hydratron.config.compose import nearest_key
from hydratron.config.keys import config_keys
from tests.support import ROOT, command

LINES = {
    "hydratron ex": ["export"],
    "hydratron export run out --d": ["--dtype"],
    "hydratron train optim.wa": ["optim.warmup="],
    "hydratron plan --gpu H100 +experiment=ti": ["tiny"],
    "python train.py +experiment=tiny optim=m": ["muon"],
    "python train.py +experiment=tiny trainer.st": ["trainer.steps=", "trainer.stop_at="],
    "python other.py trainer.st": [],
}


@pytest.mark.parametrize("installer", ["hydratron", "python train.py"])
def test_tab_completion(installer):
    lines = dict(list(LINES.items())[installer == "hydratron" :: 2])
    script = f'eval "$({installer} -sc install=bash)"; complete -p python hydratron > /dev/null || exit 1\n'
    for line in lines:
        script += f"COMPREPLY=() COMP_LINE='{line}' COMP_POINT={len(line)}; _hydratron_complete\n"
        script += 'echo "${COMPREPLY[@]}"\n'
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", script], cwd=ROOT, env=env, text=True)
    assert [line.split() for line in output.splitlines()] == list(lines.values())


def test_help_says_what_each_key_means():
    status, output = command("--help")
    assert status == 0 and "experiment: " in output, output
    for key in config_keys():
        assert f"{key.name}={key.default} {key.meaning}".replace("`", "") in " ".join(output.split())


@pytest.mark.parametrize(
    ("typed", "suggested"),
    [
        ("trainer.stepz", "trainer.steps"),
        ("trainr.steps", "trainer.steps"),
        ("lr", "optim.lr"),
        ("optim.weightdecay", "optim.weight_decay"),
        ("trainer.callbacks", "callbacks"),
        ("optim.nesterov", None),
        ("trainer.dropout", None),
        ("optim._target_", None),
        ("model.lora", None),
    ],
)
def test_a_suggestion_is_offered_only_when_it_is_close(typed, suggested):
    assert nearest_key(typed) == (f" Did you mean {suggested}?" if suggested else "")
