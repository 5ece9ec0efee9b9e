"""The plan against the tensors of real ranks, against transformers, and as a command."""

import re
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from hydratron import cli
from hydratron.config.compose import compose
from hydratron.config.layout import Layout, choose_layout
from hydratron.launch import local
from hydratron.metrics.devices import GPUS
from hydratron.model.description import describe
from hydratron.plan.memory import Footprint, choose_micro_batch, stage_memory
from hydratron.plan.ranking import Cluster, ranked_options, step_seconds
from hydratron.run.stopping import StopRequest
from tests import support

SEQ_LEN, BATCH = 32, 8
SIZES = "hidden_size=64 intermediate_size=176 num_hidden_layers=4 num_attention_heads=4 num_key_value_heads=2"
LLAMA = ["model.vocab_size=257", *(f"model.config.{size}" for size in SIZES.split())]
MODELS = {
    "llama": LLAMA,
    "untied": [*LLAMA, "model.config.tie_word_embeddings=false", "model.config.num_hidden_layers=5"],
    "qwen3": [*LLAMA, "model.config.model_type=qwen3", "+model.config.head_dim=32"],
    "mistral": [*LLAMA, "model.config.model_type=mistral", "+model.config.sliding_window=8"],
    "moe": ["model=moe", *LLAMA],
    "gpt2": ["~model.config", "+model.config={model_type:gpt2,vocab_size:257,n_embd:64,n_layer:3,n_head:4}"],
}
BF16, MUON, ONE_ROW = "trainer.precision=bf16", "optim.kind=muon", "trainer.micro_batch=1"
# Each entry is one start of ranks, which measure these models and settings one after the other.
CASES = {
    "nproc=1": [
        "llama",
        f"llama {ONE_ROW}",
        f"untied {BF16} {MUON}",
        f"qwen3 {BF16}",
        "mistral",
        f"untied {BF16} model.freeze=[*.self_attn.o_proj,lm_head]",
        "gpt2",
        f"moe {MUON}",
        f"moe {BF16}",
        "llama trainer.recompute=true",
    ],
    "nproc=2": ["llama zero=true", f"untied zero=true overlap=true {BF16} {MUON}", f"moe zero=true {BF16}"],
    "nproc=2 tp=2": [f"llama {MUON}", f"qwen3 {BF16}", "gpt2", "moe zero=true"],
    "nproc=2 tp=2 sequence_parallel=false": [f"llama {BF16}"],
    "nproc=2 pp=2": ["llama", f"untied {BF16}", f"gpt2 {ONE_ROW}", "llama trainer.recompute=true"],
    "nproc=2 pp=2 vpp=2": ["llama", f"untied {ONE_ROW}"],
    "nproc=2 cp=2": ["llama zero=true", "qwen3"],
    "nproc=2 ep=2": ["moe", f"moe zero=true {BF16} {MUON}"],
}


class Saved:
    """Counts a storage for as long as autograd holds any view of it."""

    def __init__(self, tensor, live, peak):
        self.tensor, self.live = tensor.detach(), live
        self.key = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        live[self.key] += 1
        peak["bytes"] = max(peak["bytes"], sum(size for _, size in +live))

    def __del__(self):
        self.live[self.key] -= 1


def measure_step(step, rows):
    import numpy as np
    import torch

    from hydratron.data import Batch

    params = [param for chunk in step.model.chunks for param in chunk.parameters()]
    weights = {param.untyped_storage().data_ptr() for param in params}
    live, peak = Counter(), Counter()

    def pack(tensor):
        return tensor if tensor.untyped_storage().data_ptr() in weights else Saved(tensor, live, peak)

    ids = np.random.default_rng(0).integers(1, 257, (rows, SEQ_LEN + 1))
    batch = Batch(tokens=ids[:, :-1], labels=ids[:, 1:], digest=0)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: getattr(saved, "tensor", saved)):
        step.run(step.model.split(batch), 1, 10)
    shards = list(step.model.weights.trainable())
    state = [moment for shard in shards for moment in shard.moments.values()]
    state += [shard.master for shard in shards if shard.master is not None]
    return {
        "weights": sum(param.nbytes for param in params),
        "gradients": sum(param.main_grad.nbytes for param in params if param.requires_grad),
        "optimizer": sum(tensor.nbytes for tensor in state),
        "activations": peak["bytes"],
    }


def measure_rank(configs, stop, store):
    from hydratron.engine.env import init_env

    init_env()

    import torch

    from hydratron.engine.ranks import joined, split_into_groups

    results = []
    with joined(60, store) as ranks:
        torch.set_num_threads(1)  # on busy cores, threads spend far longer waiting than these sizes take
        for cfg in configs:
            model = describe(cfg.model, None, cfg.model.vocab_size)
            layout = choose_layout(cfg, model.shape, ranks.world, SEQ_LEN)
            if not results:
                split_into_groups(layout, ranks)
            step = support.build_step(cfg, SEQ_LEN, ranks, layout)
            results.append((step.model.weights.arch, layout, measure_step(step, BATCH // layout.dp)))
    return results


@pytest.mark.parametrize("ranks", CASES)
def test_state_is_exact_and_activations_are_within_15_percent(ranks):
    configs = []
    for name, _, settings in (case.partition(" ") for case in CASES[ranks]):
        fixed = [*support.QUIET, "trainer.micro_batch=2"]
        configs.append(compose([*MODELS[name], *fixed, *support.layout(f"{ranks} {settings}")]))
    by_rank = local.run_ranks(partial(measure_rank, configs), configs[0].distributed.nproc, 0, StopRequest())

    for case, cfg, results in zip(CASES[ranks], configs, zip(*by_rank, strict=True), strict=True):
        (arch, layout, _), trainer = results[0], cfg.trainer
        footprint = Footprint.of(cfg, SEQ_LEN, trainer.precision)
        size = layout.world // layout.pp
        for stage, planned in enumerate(
            stage_memory(arch, layout, footprint, BATCH, trainer.micro_batch, "cpu")
        ):
            measured = [result[2] for result in results[stage * size : (stage + 1) * size]]
            assert planned.optimizer * size == sum(rank["optimizer"] for rank in measured), case
            for rank in measured:
                print(f"{ranks} {case}: activations {planned.activations / rank['activations'] - 1:+.1%}")
                assert (planned.weights, planned.gradients) == (rank["weights"], rank["gradients"]), case
                assert planned.activations == pytest.approx(rank["activations"], rel=0.15), case


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and gives its status and output."""
    (folder := tmp_path / "empty").mkdir()
    monkeypatch.chdir(folder)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hydratron", "plan", *map(str, arguments)])
        try:
            cli.main()
            status = 0
        except SystemExit as stop:
            status = stop.code
        assert not list(folder.iterdir())
        return status, "".join(capsys.readouterr())

    return run


def test_llama3_8b_needs_no_data_and_its_layouts_can_be_pasted(plan):
    status, output = plan("+experiment=llama3_8b", "--gpu", "h100", "--gpus", 8)
    assert status == 0, output
    assert "8,030,261,248" in output  # the published model's
    assert f"{80_000 * 256 * 8192:,}" in output
    assert "Assumed: the preset's own vocabulary" in output
    listed = re.findall(r"([\d.]+) GB, about ([\d.]+) s.*\n +(.*)", output)
    seconds = [float(each) for _, each, _ in listed]
    assert len(listed) == 5 and seconds == sorted(seconds)
    for gigabytes, _, overrides in listed[:2]:
        again = plan("+experiment=llama3_8b", *overrides.split(), "--gpu=H100")[1]
        needs = re.search(r"needs ([\d.]+) GB, which fits", again)
        assert float(needs[1]) == pytest.approx(float(gigabytes), abs=0.06)


def test_sizes_are_those_of_transformers_and_of_the_data(plan, corpus, hf_folder):
    parameters = sum(param.numel() for param in support.awkward_model("qwen3_moe").parameters())
    job = ["model=hf", f"model.path={hf_folder('qwen3_moe')}", *corpus.overrides, "trainer.global_batch=8"]
    status, output = plan(*job, "trainer.epochs=2")
    assert status == 0, output
    assert re.search(rf"parameters +{parameters:,} ", output)
    assert f"8 rows of {support.SEQ_LEN} tokens" in output
    assert re.search(rf"steps +{2 * len(corpus.train) // 8}\n", output)


def test_a_config_file_is_enough(plan, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    status, output = plan("model=hf", f"model.path={tmp_path}")
    assert status == 0 and "6,738,415,616" in output, output


def test_only_the_models_own_tokenizer_may_be_missing(plan, tmp_path):
    status, output = plan(f"model.tokenizer={tmp_path}")
    assert status == 0 and "vocabulary 32,000" in output and "could not be loaded" in output
    assert plan(f"data.tokenizer={tmp_path}")[0] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gpu Z80", "H100"),
        ("--gpus 8", "--gpu H100"),
        ("--gpu H100 --gpus 0", "at least 1"),
        ("-m optim.lr=1,2", "one job at a time"),
        ("trainer.stepz=1", "Did you mean trainer.steps"),
        ("+experiment=llama3_8b distributed.tp=3", "does not divide"),
        ("+experiment=llama3_8b --gpu L4 --gpus 1", "no layout of this job fits"),
    ],
)
def test_refusals(plan, arguments, message):
    status, output = plan(*arguments.split())
    assert status == 1 and message in output and "Traceback" not in output


@pytest.fixture(scope="module")
def llama3():
    return describe(compose(["model=llama3_8b"]).model, None), Footprint(8192, True, True, "adamw", False)


def test_the_ranking_follows_common_practice(llama3):
    model, footprint = llama3
    small = describe(compose(["model=135m"]).model, None)
    node, nodes = Cluster(GPUS["H100"], 8, 8), Cluster(GPUS["H100"], 64, 4)
    assert ranked_options(small.arch, small.shape, footprint, 256, node)[0].layout == Layout(8)
    best = ranked_options(model.arch, model.shape, footprint, 256, nodes)[0]
    assert best.layout.tp <= 4 and not best.footprint.recompute

    def seconds(layout, batch=64, **changes):
        return step_seconds(model.arch, layout, replace(footprint, **changes), batch, 1, node)

    assert seconds(Layout(8), recompute=True) > seconds(Layout(8))
    assert seconds(Layout(8, pp=8, vpp=2), batch=8) < seconds(Layout(8, pp=8), batch=8)


def test_the_automatic_micro_batch_is_the_largest_that_fits(llama3):
    arch, footprint, layout = llama3[0].arch, llama3[1], Layout(8, tp=4, sequence_parallel=True)
    size = choose_micro_batch(arch, layout, footprint, 256, 80 * 10**9)
    chosen, doubled = (
        stage_memory(arch, layout, footprint, 256, rows, "cuda")[0] for rows in (size, 2 * size)
    )
    assert chosen.fits(80e9) and not doubled.fits(80e9)
