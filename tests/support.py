"""Small corpora, awkward models and ways to run the product, shared by the tests."""

import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from hydratron.config.compose import compose, typed_keys
from hydratron.launch.launcher import launch
from hydratron.run.job import TrainingJob

ROOT = Path(__file__).parent.parent
VOCAB, SEQ_LEN = 257, 24
SMALL_MODEL = [
    f"model.vocab_size={VOCAB}",
    "model.config.hidden_size=32",
    "model.config.intermediate_size=48",
    "model.config.num_hidden_layers=2",
    "optim=adamw",
]
QUIET = ["wandb.mode=disabled", "trainer.log_every=1", "trainer.precision=fp32", "trainer.global_batch=8"]


def gradient_descent(rate):
    """With no memory and a huge epsilon AdamW is plain gradient descent, which hides no error of scale."""
    settings = f"lr={rate * 1e8} eps=1e8 beta1=0 beta2=0 weight_decay=0 warmup=0 final_lr_ratio=1 clip=null"
    return ["optim=adamw", *(f"optim.{setting}" for setting in settings.split())]


class Corpus(NamedTuple):
    overrides: list
    train: list  # rows without their padding
    validation: list


def write_corpus(folder, shards=12):
    """Falcon shards of two rows, the second padded: rows differ widely in their supervised tokens."""
    random, files = np.random.default_rng(0), []
    for number in range(shards + 1):
        lengths = [SEQ_LEN] * (2 if number == shards else 1) + [random.integers(2, SEQ_LEN)]
        files.append([random.integers(1, VOCAB, length).tolist() for length in lengths])
        padded = [row + [0] * (SEQ_LEN - len(row)) for row in files[-1]]
        (folder / f"{number:02d}.pkl").write_bytes(pickle.dumps(padded))
    (folder / "meta.json").write_text(json.dumps([f"{number:02d}.parquet" for number in range(shards + 1)]))
    overrides = ["data=falcon", f"data.path={folder / 'meta.json'}"]
    return Corpus(overrides, [row for file in files[:-1] for row in file], files[-1])


def train(run_dir, *overrides):
    """Launch from this process, and return the rows of metrics.jsonl."""
    launch(TrainingJob(compose([*QUIET, *overrides]), Path(run_dir), typed=typed_keys(overrides)))
    return read_metrics(run_dir)


def build_step(cfg, seq_len, ranks, layout=None):
    """The recipe's model, loss and optimizer, in a process whose groups exist."""
    from hydratron.config.layout import Layout
    from hydratron.engine.hooks import register_hooks
    from hydratron.metrics.timers import Timers
    from hydratron.model.description import customised, describe
    from hydratron.model.parallel import ParallelModel
    from hydratron.model.weight_sources import random_weights
    from hydratron.objectives.loss import Loss
    from hydratron.optim.optimizer import Optimizer
    from hydratron.train.step import TrainStep

    described, timers = customised(describe(cfg.model, None, cfg.model.vocab_size), cfg.model), Timers()
    model = ParallelModel(cfg, described, layout or Layout(), seq_len, ranks, timers)
    optimizer = Optimizer(cfg.optim, model, None)
    register_hooks(model.chunks, optimizer.megatron, timers)
    model.weights.fill(random_weights(described.arch, 0))
    return TrainStep(cfg.optim, model, Loss(cfg.objective, model, timers), optimizer, timers)


def read_metrics(run_dir, name="metrics.jsonl"):
    path = Path(run_dir, name)
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def layout(text):
    """ "nproc=2 tp=2" as overrides."""
    return [part if "." in part else f"distributed.{part}" for part in text.split()]


STEP_KEYS = {"train/loss", "train/grad_norm", "train/lr", "train/tokens", "data/batch_hash"}
EXACT_KEYS = ("step", "data/batch_hash", "train/tokens", "val/tokens")
ROUNDED_KEYS = ("train/loss", "train/grad_norm", "train/aux_loss", "train/lr", "val/loss")


def assert_same_numbers(rows, expected, tolerance=1e-5, unrecorded=()):
    """`unrecorded` are keys that did not exist yet when `expected` was stored."""
    assert len(rows) == len(expected) > 0
    for row, wanted in zip(rows, expected, strict=True):
        assert row.keys() >= (STEP_KEYS if row["step"] else {"val/loss"}), row["step"]
        for key in {*EXACT_KEYS, *ROUNDED_KEYS} & (row.keys() | wanted.keys()) - set(unrecorded):
            assert row.get(key) is not None and wanted.get(key) is not None, (row["step"], key)
            rounding = tolerance * (key in ROUNDED_KEYS)
            assert row[key] == pytest.approx(wanted[key], rel=rounding, abs=0), (row["step"], key)


def exported(run_dir):
    """The run's newest weights, under transformers' names."""
    from safetensors.torch import load_file

    from hydratron.checkpoint.export import export

    out = Path(run_dir, f"export-{time.monotonic_ns()}")
    export(Path(run_dir), out)
    return load_file(out / "model.safetensors")


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def start(*arguments, script=ROOT / "train.py", launcher=(), env=None, **options):
    """A real command, in a process group of its own."""
    command = [sys.executable, *launcher, str(script), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(
        command, env=os.environ | (env or {}), text=True, start_new_session=True, **pipes, **options
    )


def finish(process, timeout=180):
    """The exit status and all output."""
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, 9)
        pytest.fail(f"still running after {timeout} s:\n{process.communicate()[0]}")
    return process.returncode, output


def command(*arguments, **options):
    return finish(start(*arguments, **options))


def hydratron(*arguments, **options):
    return command(*arguments, script="hydratron", launcher=["-m"], **options)


def wait_for(condition, process, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            pytest.fail(f"the awaited moment never came:\n{finish(process, 1)[1]}")
        time.sleep(0.01)


def sabotaged(tmp_path, code):
    """A train.py that first runs `code`, in the launcher and in every rank."""
    script = tmp_path / "sabotaged.py"
    prelude = "import os, time\nfrom hydratron.engine.env import import_megatron\nimport_megatron()\n"
    rank = "def rank(): return int(os.environ.get('RANK', 0))\n"
    script.write_text(prelude + rank + code + "\n" + (ROOT / "train.py").read_text())
    return script


_LLAMA = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
    "pad_token_id": 131,  # occurs in the corpus
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
_YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
_LINEAR = {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}
_TIED = {"tie_word_embeddings": True}
_GPT2 = {"vocab_size": VOCAB, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_inner": 48, "n_positions": 40}
_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
_PARTIAL = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
_LONGROPE = _PARTIAL | {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [3.0, 7.0]}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_BY_TYPE = {"rope_parameters": {"sliding_attention": _LLAMA["rope_parameters"], "full_attention": _LINEAR}}
_SMALL = _LLAMA | {"bos_token_id": 1, "eos_token_id": 2, "head_dim": 8}
_GEMMA = _SMALL | _WINDOWS | {"query_pre_attn_scalar": 5, "final_logit_softcapping": 2.0}
_SIGMOID = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
}
_SIGMOID |= {"moe_intermediate_size": 8, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
_MLA = {"q_lora_rank": 10, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5}
_MLA |= {
    "head_dim": 4,
    "num_key_value_heads": 8,
    "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
_QWEN3_5 = _SMALL | {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": _PARTIAL}
_QWEN3_5 |= {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
}
_SHARED = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 12,
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
FAMILIES = {
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 1.5}),
    "gemma3": ("gemma3_text", _GEMMA | _BY_TYPE | {"num_key_value_heads": 1}),
    "gpt_oss": ("gpt_oss", _SMALL | _WINDOWS | _EXPERTS | {"rope_parameters": _YARN}),
    "deepseek_v3": (
        "deepseek_v3",
        _SMALL | _SIGMOID | _MLA | {"num_hidden_layers": 3, "attention_bias": True},
    ),
    "glm4_moe": ("glm4_moe", _SMALL | _SIGMOID | {"use_qk_norm": True, "rope_parameters": _PARTIAL}),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5 | _SHARED | {"num_key_value_heads": 1}),
    "phi3": (
        "phi3",
        _SMALL | {"hidden_size": 64, "rope_parameters": _LONGROPE, "original_max_position_embeddings": 32},
    ),
    "olmo2": ("olmo2", _SMALL | {"attention_bias": True}),
    "olmo3": ("olmo3", _SMALL | _WINDOWS | _BY_TYPE | {"num_key_value_heads": 1}),
    "smollm3": ("smollm3", _SMALL | _WINDOWS | {"use_sliding_window": True, "no_rope_layers": [0, 1]}),
    "granite": ("granite", _SMALL | _GRANITE | {"hidden_act": "relu2"}),
    "llama": (
        "llama",
        _LLAMA | {"rope_parameters": _LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "llama-tied": (
        "llama",
        _LLAMA | _TIED | {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 5},
    ),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 5, "rope_parameters": _LINEAR}),
    "ministral": (
        "ministral",
        _LLAMA | {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2": (
        "qwen2",
        _LLAMA | _TIED | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", _LLAMA | {"rope_parameters": _YARN}),
    "gpt2": ("gpt2", _GPT2 | {"bos_token_id": 1, "eos_token_id": 1}),
    "gpt2-untied": ("gpt2", _GPT2 | {"bos_token_id": 1, "eos_token_id": 1, "tie_word_embeddings": False}),
    "mixtral": ("mixtral", _LLAMA | _EXPERTS | {"num_hidden_layers": 4, "sliding_window": 9}),
    "qwen3_moe": (
        "qwen3_moe",
        _LLAMA | _EXPERTS | _TIED | {"moe_intermediate_size": 16, "norm_topk_prob": False},
    ),
}


def awkward_model(name):
    """No weight has a value, such as a norm's 1 or a bias's 0, that would hide a mistake.

    `name` is one of FAMILIES, or a model type with its fields.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, fields = FAMILIES[name] if isinstance(name, str) else name
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **json.loads(json.dumps(fields))),
        attn_implementation="eager",  # the only one that has sinks and soft caps
        experts_implementation="eager",  # the grouped kernel takes only some widths
    )
    with torch.no_grad():
        biases = (each for name, each in model.named_buffers() if name.endswith("correction_bias"))
        for param in (*model.parameters(), *biases):
            param.add_(0.2 * torch.randn_like(param))
    return model.eval()


def reference_loss(model, rows):
    """transformers on each row alone, weighted by its targets."""
    import torch

    batches = (torch.tensor([row]) for row in rows if row[1:])
    losses = [model(ids, labels=ids, use_cache=False).loss * (ids.numel() - 1) for ids in batches]
    return sum(losses) / sum(len(row) - 1 for row in rows)


def wandb_records(run_dir):
    """The records of each of a run's offline files, oldest first, as wandb's own tool reads them."""
    files = sorted(Path(run_dir).glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime)
    inspect = [sys.executable, "-m", "wandb", "leet", "inspect", "--json"]
    return [list(map(json.loads, subprocess.check_output([*inspect, file]).splitlines())) for file in files]
