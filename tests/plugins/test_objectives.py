"""The user's objectives and the z-loss, against plain torch on a transformers model."""

import pytest
import torch
import torch.nn.functional as F

from hydratron.errors import UserError
from hydratron.model import head
from tests.plugins.oracle import (
    EXAMPLES,
    IDEAS,
    assert_follows,
    assert_same_weights,
    in_two_starts,
    plain_torch,
    run_on,
    sgd,
)
from tests.support import assert_same_numbers, awkward_model, train


def per_token(row_loss):
    """`row_loss` gets one row's hidden states, logits and labels, at the positions that have a label."""

    def loss(model, rows):
        total = 0
        for row in rows:
            hidden = model.base_model(ids := torch.tensor([row])).last_hidden_state[0, :-1]
            total += row_loss(hidden, model.lm_head(hidden), ids[0, 1:]).sum()
        return total / sum(len(row) - 1 for row in rows)

    return loss


def by_row(hidden, logits, labels):
    skipping = F.cross_entropy(logits[:-1], labels[1:], reduction="sum")
    size = hidden.square().mean(-1).sum()
    return (
        20 * ((F.cross_entropy(logits, labels, reduction="sum") + 1).sqrt() - 1) + 0.3 * skipping + 0.5 * size
    )


def odd(hidden, logits, labels):
    plain = 0.7 * F.cross_entropy(logits, labels, reduction="none") + 0.05 * logits.logsumexp(-1).square()
    return torch.where(labels % 3 == 0, plain, -logits[range(len(labels)), labels] * (labels % 3 == 1))


ORACLES = {
    "ideas.RowObjective": by_row,
    "ideas.OddTokenLoss": odd,
    "ideas.ScaledTokenLoss": lambda *row: 3 * odd(*row),
    "label_smoothing.LabelSmoothing": lambda _, *row: F.cross_entropy(
        *row, label_smoothing=0.1, reduction="sum"
    ),
}


@pytest.mark.parametrize(
    ("target", "family", "first", "then"),
    [
        ("ideas.RowObjective", "llama-tied", "nproc=1", "nproc=4 tp=2 cp=2"),
        (
            "ideas.RowObjective",
            "llama",
            "nproc=2 tp=2 sequence_parallel=false",
            "nproc=2 zero=true overlap=true",
        ),
        ("ideas.OddTokenLoss", "llama-tied", "nproc=1", "nproc=4 tp=2 cp=2"),
        ("ideas.ScaledTokenLoss", "gpt2-untied", "nproc=1", "trainer.micro_batch=3"),
        ("label_smoothing.LabelSmoothing", "qwen2", "nproc=1", "nproc=2 pp=2"),
    ],
)
def test_an_objective_equals_plain_torch(
    target, family, first, then, hf_folder, corpus, tmp_path, monkeypatch
):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 64 * 320)  # several chunks, in this process
    run = [*run_on(hf_folder(family), corpus), *sgd(0.05), f"objective._target_={target}"]
    rows = in_two_starts(tmp_path, [*run, IDEAS if "ideas" in target else EXAMPLES], first, then)
    model, loss = awkward_model(family), per_token(ORACLES[target])
    assert_follows(rows, plain_torch(model, [torch.optim.SGD(model.parameters(), 0.05)], corpus.train, loss))
    assert_same_weights(tmp_path, model)
    assert rows[-1]["val/loss"] == pytest.approx(loss(model, corpus.validation).item(), rel=1e-4)
    assert rows[-1]["time/forward/objective"] > 0
    if "Row" in target:
        size = per_token(lambda hidden, *_: hidden.square().mean(-1))(model, corpus.validation)
        assert rows[-1]["val/size"] == pytest.approx(size.item(), rel=1e-4) and rows[-1]["train/size"] > 0


def test_the_z_loss_is_minimised_and_reported_apart(hf_folder, corpus, tmp_path):
    run = [*run_on(hf_folder("qwen3"), corpus), *sgd(0.05), "objective.z_loss=0.1"]
    rows = in_two_starts(tmp_path, run, "nproc=1", "nproc=2 tp=2")
    loss = per_token(lambda _, z, y: F.cross_entropy(z, y, reduction="none") + 0.1 * z.logsumexp(-1).square())
    model = awkward_model("qwen3")
    totals = [row | {"total": row["train/loss"] + 0.1 * row["train/z_loss"]} for row in rows]
    assert_follows(
        totals, plain_torch(model, [torch.optim.SGD(model.parameters(), 0.05)], corpus.train, loss), "total"
    )


def test_an_objectives_state_resumes(small, tmp_path):
    run = [*small, IDEAS, "objective._target_=ideas.Annealed", "trainer.micro_batch=8"]
    assert_same_numbers(in_two_starts(tmp_path / "a", run, "", "nproc=2 pp=2"), train(tmp_path / "b", *run))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective._target_=ideas.mean_loss", "Return sums, not means"),
        ("objective._target_=ideas.mean_loss distributed.nproc=2 distributed.pp=2", "Return sums, not means"),
        ("objective._target_=ideas.unmasked_loss", "a row with nothing to predict"),
        ("objective._target_=ideas.noisy_loss", "no random numbers"),
        ("objective._target_=ideas.RowObjective objective.z_loss=0.1", "z_loss"),
        ("objective._target_=nosuch.Loss", "No module named 'nosuch'.*code.dir"),
        ("objective.zloss=1", "unknown key objective.zloss"),
    ],
)
def test_refusals_come_before_the_first_step(overrides, message, small, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tmp_path, *small, IDEAS, *overrides.split())
    assert not (tmp_path / "run.json").exists()
