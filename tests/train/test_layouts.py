"""Every layout follows one process. Gradient descent makes each gradient show in the weights."""

import functools

import pytest
import torch

from tests.support import assert_same_numbers, exported, gradient_descent, layout, train

DENSE = [
    "trainer.micro_batch=1",
    "trainer.recompute=true",
    "nproc=2",
    "nproc=2 zero=true",
    "nproc=2 overlap=true trainer.micro_batch=2",
    "nproc=2 zero=true overlap=true trainer.micro_batch=2",
    "nproc=2 tp=2 sequence_parallel=false",
    "nproc=2 tp=2 sequence_parallel=true",
    "nproc=2 pp=2",
    "nproc=2 pp=2 vpp=2",
    "nproc=2 cp=2",
    "nproc=4 cp=4",
    "nproc=4 pp=4",
    "nproc=4 tp=2 cp=2 zero=true trainer.recompute=true",
    "nproc=4 pp=2 vpp=2 zero=true overlap=true",
    "nproc=8 tp=2 pp=2 vpp=2 zero=true overlap=true trainer.recompute=true",
    "nproc=8 tp=2 pp=2 cp=2",
]
EXPERTS = [
    "trainer.micro_batch=1 trainer.recompute=true",
    "nproc=2",
    "nproc=2 ep=2",
    "nproc=2 tp=2 zero=true",
    "nproc=4 ep=4 cp=2 trainer.recompute=true",
    "nproc=4 ep=2 zero=true overlap=true trainer.micro_batch=1",
    "nproc=8 tp=2 pp=2 vpp=2 ep=2 zero=true overlap=true",
]
CASES = [
    *(("llama-tied", "descent", ranks) for ranks in DENSE),
    *(("mixtral", "descent", ranks) for ranks in EXPERTS),
    ("gpt2", "descent", "nproc=8 tp=2 pp=2 cp=2 overlap=true"),
    ("qwen3", "descent", "nproc=4 tp=2 pp=2 sequence_parallel=false"),
    ("qwen3_moe", "descent", "nproc=4 tp=2 ep=2 cp=2"),
    ("qwen3", "muon", "nproc=4 tp=4 sequence_parallel=false"),  # more ranks than key-value heads
    ("gemma3", "muon", "nproc=4 tp=2 pp=2"),
    ("olmo3", "descent", "nproc=4 tp=2 cp=2 sequence_parallel=false"),
    ("qwen3_5", "descent", "nproc=4 tp=2 cp=2 sequence_parallel=false"),
    ("qwen3_5_moe", "muon", "nproc=8 tp=2 pp=2 cp=2 ep=2 zero=true overlap=true"),
    ("gpt_oss", "muon", "nproc=4 tp=2 cp=2 ep=4 zero=true overlap=true trainer.recompute=true"),
    ("deepseek_v3", "muon", "nproc=8 tp=2 pp=2 cp=2 ep=2 zero=true overlap=true trainer.recompute=true"),
    ("llama-tied", "muon", "nproc=2 zero=true overlap=true"),
    ("llama-tied", "muon", "nproc=8 tp=2 pp=2 zero=true"),
    ("gpt2", "muon", "nproc=2 tp=2"),
    ("mixtral", "muon", "nproc=4 tp=2 ep=2 zero=true"),
]
OPTIMIZERS = {"descent": gradient_descent(0.3), "muon": ["optim=muon", "optim.lr=0.01", "optim.eps=1e-3"]}


@pytest.fixture(scope="module")
def run(hf_folder, corpus, tmp_path_factory):
    @functools.cache
    def run(name, optimizer, ranks):
        # From scratch, so that the initial weights are compared too; large ones, so that every part matters.
        model = ["model=hf", f"model.path={hf_folder(name)}", "model.pretrained=false"]
        model += [
            "+model.config.initializer_range=0.2",
            *(["model.aux_loss=0.5"] if "mixtral" in name else []),
        ]
        steps = ["trainer.steps=4", "trainer.eval_every=2", "seed=1"]
        folder = tmp_path_factory.mktemp("run")
        return train(
            folder, *model, *corpus.overrides, *steps, *OPTIMIZERS[optimizer], *layout(ranks)
        ), exported(folder)

    return run


@pytest.mark.parametrize(("name", "optimizer", "ranks"), CASES)
def test_layout_follows_one_process(run, name, optimizer, ranks):
    expected, expected_weights = run(name, optimizer, "trainer.micro_batch=8")
    rows, weights = run(name, optimizer, ranks)
    assert_same_numbers(rows, expected)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-5)
