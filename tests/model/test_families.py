"""Every family against transformers, through import, one step of gradient descent, and export."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from hydratron.checkpoint.export import export
from tests.support import FAMILIES, awkward_model, gradient_descent, layout, reference_loss, train


@pytest.mark.parametrize("ranks", ["nproc=1", "nproc=2 tp=2"])
@pytest.mark.parametrize("name", FAMILIES)
def test_loss_and_gradients_match_transformers(name, ranks, hf_folder, corpus, tmp_path):
    source = ["model=hf", f"model.path={hf_folder(name)}", *corpus.overrides]
    whole_corpus = ["trainer.steps=1", f"trainer.global_batch={len(corpus.train)}"]
    (row,) = train(tmp_path / "run", *source, *whole_corpus, *gradient_descent(1), *layout(ranks))

    model = awkward_model(name)
    loss = reference_loss(model, corpus.train)
    loss.backward()
    norm = torch.cat([param.grad.flatten() for param in model.parameters()]).norm()
    assert row["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert row["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-5)

    export(tmp_path / "run", tmp_path / "out")
    stepped, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    for (key, before), after in zip(model.named_parameters(), stepped.parameters(), strict=True):
        error = (before - after - before.grad).abs().max()
        assert error <= 1e-4 * before.grad.abs().max() + 2e-7, key  # the weights' own rounding
    assert row["val/loss"] == pytest.approx(reference_loss(stepped, corpus.validation).item(), rel=1e-5)
