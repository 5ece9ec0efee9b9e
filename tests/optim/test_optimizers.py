"""Our update rules against torch's optimizers on a transformers model."""

import math

import pytest
import torch

from hydratron.config.optim import OptimConfig
from hydratron.optim.guard import UpdateGuard
from hydratron.optim.muon import orthogonalise
from hydratron.optim.schedule import build_schedule
from tests.support import awkward_model, exported, reference_loss, train

RATE, DECAY, EPS = 0.01, 0.3, 1e-4


# torch's Muon works in bf16.
@pytest.mark.parametrize(("optim", "tolerance"), [("adamw", 1e-5), ("muon", 1e-3)])
def test_three_steps_match_torch(optim, tolerance, hf_folder, corpus, tmp_path):
    settings = f"lr={RATE} weight_decay={DECAY} eps={EPS} warmup=0 final_lr_ratio=1 clip=0.2".split()
    run = [
        "trainer.steps=3",
        f"trainer.global_batch={len(corpus.train)}",
        *corpus.overrides,
        f"optim={optim}",
    ]
    train(
        tmp_path,
        "model=hf",
        f"model.path={hf_folder('qwen2')}",
        *run,
        *(f"optim.{each}" for each in settings),
    )

    model = awkward_model("qwen2")
    hidden = [
        p for name, p in model.named_parameters() if p.dim() == 2 and "layers" in name and optim == "muon"
    ]
    rest = [p for p in model.parameters() if all(p is not other for other in hidden)]
    groups = [{"params": [p], "weight_decay": DECAY * (p.dim() == 2)} for p in rest]
    optimizers = [torch.optim.AdamW(groups, RATE, betas=(0.9, 0.95), eps=EPS)]
    if hidden:
        optimizers.append(torch.optim.Muon(hidden, RATE, weight_decay=DECAY, adjust_lr_fn="match_rms_adamw"))
    for _ in range(3):
        model.zero_grad()
        reference_loss(model, corpus.train).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2) > 0.2
        for optimizer in optimizers:
            optimizer.step()
    ours = exported(tmp_path)
    for name, param in model.named_parameters():
        assert (ours[name] - param).abs().mean() < tolerance / 5, name


@pytest.mark.parametrize("shape", [(24, 64), (64, 24)])
def test_orthogonalising_keeps_directions_and_evens_out_their_sizes(shape):
    torch.manual_seed(0)
    matrices = torch.randn(3, *shape) * torch.logspace(-1, 0, shape[1])
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    in_own_basis = u.mT @ orthogonalise(matrices * 1e-4) @ vh.mT
    sizes = in_own_basis.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(in_own_basis, sizes.diag_embed(), rtol=0, atol=1e-4)
    assert 0.6 < sizes.min() <= sizes.max() < 1.3


def test_cosine_matches_torch_after_a_linear_warm_up():
    cfg = OptimConfig(lr=2.0, warmup=4, final_lr_ratio=0.1)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=16, eta_min=0.2)
    expected = [0.5, 1.0, 1.5, 2.0]
    for _ in range(16):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert [cfg.lr * build_schedule(cfg)(step, 20) for step in range(1, 21)] == pytest.approx(expected)


def test_warm_up_stable_decay():
    cfg = OptimConfig(lr=1.0, schedule="wsd", warmup=0.2, decay=0.4, final_lr_ratio=0.0)
    assert [cfg.lr * build_schedule(cfg)(step, 10) for step in range(1, 11)] == [
        0.5,
        1,
        1,
        1,
        1,
        1,
        1,
        0.75,
        0.5,
        0.25,
    ]


def test_the_guard_skips_spikes_until_they_are_the_new_normal():
    guard, skipped = UpdateGuard(2.0, torch.device("cpu")), []
    for loss in [1, 1.1, math.nan, 9, 1, *[5] * 6]:
        guard.count(skip := guard.should_skip(torch.tensor(loss, dtype=torch.float64), torch.tensor(1.0)))
        skipped.append(int(skip))
    assert skipped == [0, 0, 1, 1, 0, 1, 1, 1, 0, 0, 0]
    assert guard.state_dict().items() >= {"updates": 6, "skipped": 5, "longest_nonfinite_run": 1}.items()


@pytest.mark.parametrize("name", ["linear", "constant"])
def test_linear_and_constant_follow_transformers_one_step_ahead_in_the_warm_up(name):
    from transformers import get_scheduler

    scheduler = get_scheduler(
        name + "_with_warmup" * (name == "constant"), torch.optim.SGD([torch.zeros(1)]), 4, 20
    )
    theirs = scheduler.lr_lambdas[0]
    ours = build_schedule(OptimConfig(schedule=name, warmup=4, final_lr_ratio=0))
    assert [ours(step, 20) for step in range(1, 21)] == pytest.approx(
        [theirs(n - (n > 4)) for n in range(1, 21)]
    )
