"""Train one small model on the transformers backend, and hold each result against transformers itself."""

import copy
import json
import math
import shutil

import pytest
import torch
import transformers
from transformers import AutoConfig

from hydratron.checkpoint.export import export
from hydratron.errors import UserError
from hydratron.model.pretrained.configs import build_config
from tests.documents import documents_loss, write_documents
from tests.support import assert_same_numbers, gradient_descent, read_metrics, train
from tests.survey.shrinking import small_fields

PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}
TYPES = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def auto_class(config):
    """The whole model's, where it has more towers than one."""
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def small_model(fields):
    torch.manual_seed(0)
    config = build_config(fields)
    with torch.device("meta"):
        size = auto_class(config).from_config(config, **PLAIN).num_parameters()
    assert size < 5e7, f"{size:,} parameters are left"
    model = auto_class(config).from_config(config, dtype=torch.float32, **PLAIN)
    with torch.no_grad():  # no weight keeps a value, such as 0 or 1, that would hide a mistake
        for param in (each for each in model.parameters() if each.is_floating_point()):
            param.add_(0.08 * torch.randn_like(param))
    return model


def load(folder):
    kind = auto_class(AutoConfig.from_pretrained(folder))
    model, report = kind.from_pretrained(folder, output_loading_info=True, dtype=torch.float32, **PLAIN)
    assert not any(report.values()), report
    with torch.device("meta"):  # loading forgets that tables of sines are frozen
        fresh = kind.from_config(copy.deepcopy(model.config))
    for name, param in fresh.named_parameters():
        model.get_parameter(name).requires_grad_(param.requires_grad)
    return model


def survey(model_type, folder):
    """ "passes", or the refusal. Anything else raises."""
    try:
        fields = small_fields(model_type)
    except Exception:  # it has no default config
        fields = {"model_type": model_type}
    corpus, source = write_documents(folder), folder / "model"
    run = [
        "model=hf",
        f"model.path={source}",
        "model.backend=transformers",
        *corpus.overrides,
        "data.tokenizer=null",
    ]
    shutil.copytree(folder / "tokenizer", source)
    try:
        small_model(fields).save_pretrained(source)
        (loss := documents_loss(model := load(source), corpus.train)).backward()
    except Exception as error:  # transformers cannot train it on text either, so we must refuse it
        if "parameters are left" in str(error):
            raise
        (source / "config.json").write_text(json.dumps(fields))
        model = loss = None
    try:
        (row,) = train(folder / "step", *run, *gradient_descent(1), "trainer.steps=1", "model.aux_loss=0")
    except UserError as error:
        assert not any((folder / "step").iterdir())
        return " ".join(str(error).split())
    check_step(model, loss, row, folder, corpus)
    check_resuming(folder, run)
    return "passes"


def check_step(model, loss, row, folder, corpus):
    """The loss of packed documents, every gradient, and the export."""
    assert row["train/loss"] == pytest.approx(loss.item(), rel=2e-5)
    export(folder / "step", folder / "out")
    stepped = load(folder / "out")
    assert type(stepped) is type(model)
    before, largest = (
        model.state_dict(keep_vars=True),
        max(p.grad.abs().max() for p in model.parameters() if p.grad is not None),
    )
    for name, after in stepped.state_dict().items():
        if (grad := before[name].grad) is None:
            assert torch.equal(before[name], after), name
        else:
            error = (before[name] - after - grad).abs().max()
            assert error <= 1e-3 * grad.abs().max() + 1e-6 * (largest + after.abs().max()), name
    assert row["val/loss"] == pytest.approx(documents_loss(stepped, corpus.validation).item(), rel=1e-4)


def check_resuming(folder, run):
    """From scratch, with Muon and bf16. The interrupted run also recomputes its layers."""
    run = [
        *run,
        "model.pretrained=false",
        "optim=muon",
        "optim.lr=0.01",
        "trainer.precision=bf16",
        "trainer.steps=3",
    ]
    run += ["data.isolate_documents=false"]
    train_unless_refused(folder / "whole", run, "trainer.precision=fp32")
    train(folder / "resumed", *run, "trainer.stop_at=1")
    train_unless_refused(folder / "resumed", [*run, "trainer.recompute=true"], "trainer.recompute=false")
    rows, expected = read_metrics(folder / "resumed"), read_metrics(folder / "whole")
    assert all(math.isfinite(row["train/grad_norm"]) for row in expected)
    assert_same_numbers(rows, expected, tolerance=0)


def train_unless_refused(run_dir, run, way_on):
    try:
        train(run_dir, *run)
    except UserError as error:
        assert way_on in str(error)
        print("NEEDS", way_on)
        run.append(way_on)
        train(run_dir, *run)
