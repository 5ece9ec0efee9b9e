"""Plain torch on a transformers model, and the overrides for the same run in Hydratron."""

from pathlib import Path

import pytest
import torch

from hydratron.checkpoint.chunks import StoredTensors
from hydratron.checkpoint.export import read_tensors, sound_checkpoint
from hydratron.checkpoint.model_files import saved_model
from hydratron.config.schema import stored_config
from hydratron.model.description import customised
from hydratron.run.checkpoints import read_state
from tests.support import ROOT, layout, reference_loss, train

IDEAS, EXAMPLES = f"code.dir={Path(__file__).parent}", f"code.dir={ROOT / 'examples'}"
STEPS = 3


def run_on(folder, corpus):
    """Every step takes the whole corpus, at a constant rate."""
    model = "model=hf", f"model.path={folder}", "optim.schedule=constant", "optim.warmup=0", "optim.clip=null"
    return [*model, *corpus.overrides, f"trainer.steps={STEPS}", f"trainer.global_batch={len(corpus.train)}"]


def sgd(rate):
    return ["optim=torch", "optim.torch._target_=torch.optim.SGD", f"optim.lr={rate}"]


def in_two_starts(run_dir, overrides, first, then):
    train(run_dir, *overrides, *layout(first), "trainer.stop_at=1")
    return train(run_dir, *overrides, *layout(then))


def plain_torch(model, optimizers, rows, loss=reference_loss, clip=None):
    """The loss and the gradient norm of each step."""
    found = []
    for _ in range(STEPS):
        model.zero_grad()
        (value := loss(model, rows)).backward()
        found.append((value.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), clip or 1e9).item()))
        for optimizer in optimizers:
            optimizer.step()
    return found


def weights_of(run_dir):
    """Under the names of transformers' files, the user's own tensors among them."""
    folder = sound_checkpoint(Path(run_dir))
    arch = customised(saved_model(folder), stored_config(read_state(folder)["config"]).model).arch
    return read_tensors(StoredTensors(folder), arch.named_tensors.values(), torch.float32)


def assert_follows(rows, expected, key="train/loss"):
    assert len(rows) == len(expected) == STEPS
    for row, wanted in zip(rows, expected, strict=True):
        assert (row[key], row["train/grad_norm"]) == pytest.approx(wanted, rel=1e-4)


def assert_same_weights(run_dir, model, tolerance=2e-5):
    from hydratron.api import load_model

    ours = {name.replace(".call.module", ""): each for name, each in load_model(run_dir).named_parameters()}
    torch.testing.assert_close(ours, dict(model.named_parameters()), rtol=0, atol=tolerance)
