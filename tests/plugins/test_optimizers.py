"""The user's optimizers, parameter groups and freezing, against plain torch on a transformers model."""

import random
from fnmatch import fnmatch

import pytest
import torch

from examples.lars import Lars
from hydratron.errors import UserError
from tests.plugins import ideas
from tests.plugins.oracle import (
    EXAMPLES,
    IDEAS,
    assert_follows,
    assert_same_weights,
    in_two_starts,
    plain_torch,
    run_on,
    sgd,
    weights_of,
)
from tests.support import assert_same_numbers, awkward_model, train


@pytest.mark.parametrize(
    ("family", "target", "kind", "arguments", "first", "then"),
    [
        (
            "qwen2",
            "torch.optim.SGD",
            torch.optim.SGD,
            {"momentum": 0.9, "weight_decay": 0.1},
            "nproc=2",
            "nproc=2",
        ),
        ("gpt2", "torch.optim.Adafactor", torch.optim.Adafactor, {}, "nproc=2 tp=2", "nproc=2 pp=2"),
        (
            "llama-tied",
            "lars.Lars",
            Lars,
            {"momentum": 0.5},
            "nproc=1",
            "nproc=4 pp=2 zero=true overlap=true",
        ),
        (
            "mixtral",
            "torch.optim.SGD",
            torch.optim.SGD,
            {"momentum": 0.9},
            "nproc=2 ep=2",
            "nproc=2 ep=2 zero=true",
        ),
        ("llama", "ideas.GlobalNorm", ideas.GlobalNorm, {}, "nproc=2", "nproc=2 cp=2"),
    ],
)
def test_a_torch_optimizer_equals_plain_torch(
    family, target, kind, arguments, first, then, hf_folder, corpus, tmp_path
):
    run = [
        *run_on(hf_folder(family), corpus),
        "optim=torch",
        f"optim.torch._target_={target}",
        "optim.clip=0.5",
    ]
    run += [f"optim.torch.{key}={value}" for key, value in (arguments | {"lr": 0.05}).items()]
    rows = in_two_starts(tmp_path, [*run, IDEAS if "ideas" in target else EXAMPLES], first, then)
    model = awkward_model(family)
    assert_follows(
        rows, plain_torch(model, [kind(model.parameters(), lr=0.05, **arguments)], corpus.train, clip=0.5)
    )
    if family != "gpt2":  # whose keys' bias has no gradient but for rounding, which Adafactor scales up
        assert_same_weights(tmp_path, model)


def test_torchs_muon_takes_the_hidden_matrices(hf_folder, corpus, tmp_path):
    run = [*run_on(hf_folder("llama"), corpus), "optim.lr=0.01", "optim.eps=1e-3", "optim.weight_decay=0.1"]
    theirs = (
        "optim=torch",
        "optim.torch._target_=torch.optim.Muon",
        "optim.torch.adjust_lr_fn=match_rms_adamw",
    )
    with pytest.raises(UserError, match=r"optim\.scope=hidden"):
        train(tmp_path / "torch", *run_on(hf_folder("llama"), corpus), *theirs)
    rows = train(tmp_path / "torch", *run, *theirs, "optim.scope=hidden")
    assert_same_numbers(
        rows, train(tmp_path / "ours", *run, "optim=muon"), tolerance=1e-2
    )  # torch's is in bf16


def test_an_update_rule_shares_the_model_with_adamw(hf_folder, corpus, tmp_path):
    run = [*run_on(hf_folder("llama"), corpus), IDEAS, "optim.rule._target_=ideas.FirstLayerMomentum"]
    run += ["optim.lr=0.02", "optim.eps=1e-3", "optim.weight_decay=0"]
    rows = in_two_starts(tmp_path, run, "nproc=2 zero=true", "nproc=2 tp=2")
    model = awkward_model("llama")
    first = list(model.model.layers[0].parameters())
    rest = [param for param in model.parameters() if all(param is not other for other in first)]
    momentum = torch.optim.SGD(first, 0.02, momentum=0.5)
    slowing = torch.optim.lr_scheduler.LambdaLR(momentum, lambda done: 1 / (done + 1))
    adamw = torch.optim.AdamW(rest, 0.02, (0.9, 0.95), 1e-3, 0)
    assert_follows(rows, plain_torch(model, [momentum, slowing, adamw], corpus.train))
    assert_same_weights(tmp_path, model)


PATTERNS = {
    "llama-tied": [
        "*.q_proj.*",
        "*.v_proj.bias",
        "*.up_proj.weight",
        "*norm*",
        "model.layers.[0-2].*",
        "*embed*",
    ],
    "gpt2-untied": ["*.wte.*", "*.wpe.*", "lm_head.*", "*.h.0.*", "*.c_attn.weight", "*.bias"],
    "qwen3_moe": [
        "*.experts.gate_up_proj",
        "*.mlp.gate.*",
        "*.k_norm.*",
        "*.k_proj.*",
        "*.layers.0.*",
        "*embed*",
    ],
}
LAYOUTS = ["nproc=2 tp=2", "nproc=2 pp=2", "nproc=2 zero=true overlap=true", "trainer.recompute=true"]


@pytest.mark.parametrize("seed", range(6))
def test_drawn_groups_and_frozen_parameters_equal_plain_torch(seed, hf_folder, corpus, tmp_path):
    rng, family = random.Random(seed), list(PATTERNS)[seed % 3]
    frozen, faster, undecayed = (rng.sample(PATTERNS[family], 2) for _ in range(3))
    run = [*run_on(hf_folder(family), corpus), "optim.lr=0.01", "optim.eps=1e-3", "optim.weight_decay=0.5"]
    run += [f"model.freeze={frozen}", f"optim.groups.fast={{match: {faster}, lr_scale: 3}}"]
    run += [f"optim.groups.free.match={undecayed}", "optim.groups.free.weight_decay=0"]
    rows = in_two_starts(tmp_path, run, *rng.sample(LAYOUTS, 2))

    model, groups = awkward_model(family), []
    for name, param in model.named_parameters():
        is_frozen, is_fast, is_free = (
            any(fnmatch(name, p) for p in each) for each in (frozen, faster, undecayed)
        )
        param.requires_grad_(not is_frozen)
        decay = 0 if is_free or param.dim() < 2 else 0.5
        groups.append({"params": [param], "lr": 0.03 if is_fast else 0.01, "weight_decay": decay})
    assert_follows(
        rows, plain_torch(model, [torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-3)], corpus.train)
    )
    assert_same_weights(tmp_path, model, 1e-4)


@pytest.mark.parametrize(
    ("trained", "ranks"),
    [
        ("lm_head", "nproc=2 pp=2 zero=true overlap=true"),
        ("model.embed_tokens", "nproc=2 pp=2 vpp=2"),
        ("model.layers.3.block_sparse_moe.experts.1.w3", "nproc=2 ep=2 zero=true"),
    ],
)
def test_frozen_weights_come_back_exactly_from_bf16_and_muon(trained, ranks, hf_folder, corpus, tmp_path):
    from safetensors.torch import load_file

    before = load_file(hf_folder("mixtral") / "model.safetensors")
    frozen = [name for name in before if name != f"{trained}.weight"]
    run = [
        *run_on(hf_folder("mixtral"), corpus),
        f"model.freeze={frozen}",
        "optim=muon",
        "trainer.precision=bf16",
    ]
    in_two_starts(tmp_path, run, ranks, "nproc=1")
    after = weights_of(tmp_path)
    assert [name for name in before if not torch.equal(before[name], after[name])] == [f"{trained}.weight"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.freeze=[q_proj]", r"matches no parameter. Did you mean '\*q_proj\*'"),
        ("model.freeze=[*]", "nothing to train"),
        ("optim.groups.a={match:nosuch,lr:1}", "optim.groups.a.match: 'nosuch' matches no parameter"),
        ("optim.groups.a.match=lm_head", "needs `lr`"),
        ("optim=torch", "needs a class"),
        ("optim.torch._target_=torch.optim.SGD", "add optim=torch"),
        ("optim=torch optim.torch._target_=torch.optim.SGD optim.torch.momentun=1", "unexpected keyword"),
        ("optim=torch optim.torch._target_=torch.optim.SGD optim.beta1=0.5", "built-in AdamW's"),
        ("optim=torch optim.torch._target_=torch.optim.Sgd", "cannot be imported"),
        ("optim=torch optim.torch._target_=torch.optim.LBFGS", "needs a closure"),
        ("optim=torch optim.torch._target_=torch.optim.Rprop optim.weight_decay=0.1", "has no weight_decay"),
        ("optim=torch optim.torch._target_=ideas.Forgetful", "would not resume exactly"),
        (
            "optim=torch optim.torch._target_=ideas.GlobalNorm distributed.nproc=2 distributed.pp=2",
            "on one rank",
        ),
        ("optim.rule._target_=ideas.NormalisedRule", "each element on its own"),
        ("optim.schedule._target_=ideas.mean_loss", r"must be callable as f\(step, steps\)"),
        ("optim.schedule=constant optim.final_lr_ratio=0.5", "has none"),
    ],
)
def test_refusals_come_before_the_first_step(overrides, message, small, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tmp_path, *small, IDEAS, *overrides.split())
    assert not (tmp_path / "run.json").exists()


def test_neither_freezing_nor_the_optimizers_class_may_change_in_a_run(small, tmp_path):
    train(tmp_path, *small, *sgd(0.1), "trainer.stop_at=1")
    for change in "model.freeze=[*norm*]", "optim.torch._target_=torch.optim.Adam":
        with pytest.raises(UserError, match="cannot change in the middle"):
            train(tmp_path, *small, *sgd(0.1), change)
