"""The hooks on the installed release's real models and configs."""

import logging

import pytest
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from hydratron.config.compose import compose
from hydratron.config.layout import Layout
from hydratron.engine import hooks, releases
from hydratron.engine.env import init_env
from hydratron.engine.ranks import joined, split_into_groups
from hydratron.errors import UserError
from hydratron.metrics.timers import Timers
from tests.support import QUIET, SMALL_MODEL, assert_same_numbers, build_step, layout, train


@pytest.fixture
def build():
    init_env()
    with joined(60) as ranks:
        split_into_groups(Layout(), ranks)

        def step(settings):
            return build_step(compose([*SMALL_MODEL, *QUIET, *layout(settings)]), 16, ranks)

        yield step


def callbacks(config):
    return config.no_sync_func, config.grad_sync_func, config.param_sync_func


def test_without_overlap_only_scaling_finalising_and_timers_are_set(build):
    step, timers = build("zero=true"), Timers()
    hooks.register_hooks(step.model.chunks, step.optimizer.megatron, timers)
    config = step.model.chunks[0].config
    assert callbacks(config) == (None, None, None)
    assert config.grad_scale_func == step.optimizer.megatron.scale_loss
    assert config.finalize_model_grads_func is hooks.finalize_summed_grads
    assert config.timers is step.optimizer.megatron.config.timers is timers


def test_settings_come_from_the_configs_and_registering_twice_is_harmless(build):
    step = build("zero=true overlap=true")
    (chunk,), optimizer = step.model.chunks, step.optimizer.megatron
    assert callbacks(chunk.config) == (chunk.no_sync, chunk.start_grad_sync, None)
    chunk.ddp_config.align_param_gather = True
    optimizer.config.align_grad_reduce = False  # as in a release that keeps it there
    for _ in range(2):
        hooks.register_hooks([chunk], optimizer)
        assert callbacks(chunk.config) == (chunk.no_sync, None, chunk.start_param_sync)


def test_several_chunks_each_get_lists(build):
    first, second = build("overlap=true"), build("overlap=true")
    chunks = first.model.chunks + second.model.chunks
    hooks.register_hooks(chunks, first.optimizer.megatron)
    expected = [chunk.no_sync for chunk in chunks], [chunk.start_grad_sync for chunk in chunks], None
    assert [callbacks(chunk.config) for chunk in chunks] == [expected] * 2


def test_fallbacks_are_logged_once(build, caplog, monkeypatch):
    monkeypatch.setattr(hooks, "_reported", set())
    with caplog.at_level(logging.DEBUG, "hydratron"):
        build("zero=true"), build("zero=true")
    (message,) = [message for message in caplog.messages if "fallbacks" in message]
    for name, default in hooks.DEFAULTS.items():
        configs = DistributedDataParallelConfig, OptimizerConfig, TransformerConfig
        assert (f"{name}={default} (default)" in message) != any(releases.has_field(c, name) for c in configs)


@pytest.mark.parametrize(
    ("setting", "named"), [("pp=2", "distributed.pp=2"), ("zero=true", "distributed.zero")]
)
def test_a_setting_works_or_is_refused_by_name(setting, named, small, tmp_path):
    run = [*small, "model.config.num_hidden_layers=3"]
    split = [*run, *layout(f"nproc=2 {setting}")]
    if "0.12" not in releases.megatron_release():
        assert_same_numbers(train(tmp_path / "split", *split), train(tmp_path / "whole", *run))
        return
    with pytest.raises(UserError, match=rf"megatron-core 0\.12\.\d+ lacks .* {named} needs"):
        train(tmp_path / "split", *split)
    assert not (tmp_path / "split").exists()
