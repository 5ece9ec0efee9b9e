"""Megatron's own loader reads our weights into its own layers, which then agree with the tuned ones."""

from contextlib import contextmanager

import pytest
import torch
from megatron.core import dist_checkpointing

from benchmarks.peers import stock_megatron
from hydratron.config.layout import Layout
from hydratron.config.schema import ModelConfig
from hydratron.engine.env import init_env
from hydratron.engine.ranks import joined, split_into_groups
from hydratron.model.description import describe
from tests.support import SEQ_LEN, SMALL_MODEL, exported, layout, train


@contextmanager
def loaded_by_megatron(run_dir):
    checkpoint = run_dir / "checkpoints" / "step_00000001"
    init_env()
    with joined(60) as ranks:
        split_into_groups(Layout(), ranks)
        stock = stock_megatron.build_model(describe(ModelConfig(), checkpoint / "hf").arch, ranks.device)
        loaded = dist_checkpointing.load(stock.sharded_state_dict(), str(checkpoint))
        yield stock, loaded


@pytest.mark.parametrize("tied", [True, False])
def test_stock_model_loads_the_checkpoint_and_gives_the_same_loss_and_gradient(tied, small, corpus, tmp_path):
    frozen = ["optim.lr=0", "trainer.steps=1", f"trainer.global_batch={len(corpus.train)}"]
    model = [f"model.config.tie_word_embeddings={tied}", "model.config.initializer_range=0.3"]
    (row,) = train(
        tmp_path, *small, *frozen, *model, *layout("nproc=2 tp=2" if tied else "nproc=2 zero=true")
    )
    with loaded_by_megatron(tmp_path) as (stock, loaded):
        assert not stock.load_state_dict(loaded, strict=False).missing_keys

        tokens = torch.tensor([row + [0] * (SEQ_LEN - len(row)) for row in corpus.train])
        labels = torch.tensor([row[1:] + [-100] * (SEQ_LEN + 1 - len(row)) for row in corpus.train])
        loss = stock_megatron.summed_loss(stock, tokens, labels) / (labels >= 0).sum()
        loss.backward()
    norm = torch.cat([param.grad.flatten() for param in stock.parameters()]).norm()
    assert (row["train/loss"], row["train/grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


def test_stock_mixture_of_experts_loads_the_checkpoint(corpus, tmp_path):
    train(tmp_path, "model=moe", *SMALL_MODEL, *corpus.overrides, "trainer.steps=1")
    with loaded_by_megatron(tmp_path) as (_, loaded):
        fused = loaded["decoder.layers.1.mlp.experts.local_experts.5.linear_fc1.weight"]
    weights, expert = exported(tmp_path), "model.layers.1.block_sparse_moe.experts.5"
    assert torch.equal(fused, torch.cat([weights[f"{expert}.w1.weight"], weights[f"{expert}.w3.weight"]]))
