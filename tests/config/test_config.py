import re
from pathlib import Path

import pytest
from hydra._internal.utils import get_args_parser
from hypothesis import given, settings
from hypothesis import strategies as st

from hydratron.config.arguments import for_hydra
from hydratron.config.compose import compose
from hydratron.config.layout import Shape, choose_layout
from hydratron.config.schema import Config, DistributedConfig, TrainerConfig
from hydratron.errors import UserError
from tests.support import ROOT, command, train


def without_torch(tmp_path, *arguments):
    """Run train.py where importing torch is itself an error."""
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked" / "torch.py").write_text("raise SystemExit('torch was imported')")
    return command(*arguments, env={"PYTHONPATH": str(tmp_path / "blocked")}, cwd=tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.stepz=3", "unknown key trainer.stepz. Did you mean trainer.steps?"),
        ("+trainer.stepz=3", "unknown key trainer.stepz. Did you mean trainer.steps?"),
        ("+model.config.hiden_size=3", "key model.config.hiden_size. Did you mean hidden_size?"),
        ("trainer.steps=many", "trainer.steps='many': it should be a valid integer"),
        ("model.config.hidden_size=1.5", "model.config.hidden_size=1.5: it should be a valid integer"),
        ("+experiment=tinny", "Could not find 'experiment/tinny'"),
        ("lr=1e-3", "unknown key lr. Did you mean optim.lr?"),
        (
            "--lr 1e-3",
            "--lr is no flag. Settings are written key=value, without dashes. Did you mean optim.lr?",
        ),
        ("experiment=tiny", "+experiment=tiny"),
        ("data=text data.path=my books/", "Hydra cannot read 'books/'"),
        ("run_dir=blocked/torch.py", "blocked/torch.py must be a folder"),
        ("model=hf", "model=hf needs model.path"),
        ("distributed.nproc=3", "trainer.global_batch=16 does not divide among 3"),
        ("distributed.nproc=8 distributed.tp=8", "The nearest layouts that work on 8 ranks"),
    ],
)
def test_a_mistake_gets_one_message_before_torch_is_imported(overrides, message, tmp_path):
    status, output = without_torch(tmp_path, *overrides.split())
    assert (status, output.count("error:")) == (1, 1), output
    assert message in output
    assert "Traceback" not in output
    assert not list(tmp_path.glob("outputs/*/*"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# @package _global_\ntrainer:\n\tsteps: 3\n", 'mine.yaml", line 3'),
        ("trainer:\n  steps: 3\n", "begin that file with the line `# @package _global_`"),
    ],
)
def test_a_mistake_in_an_experiments_file_is_named(text, message, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(text)
    status, output = without_torch(tmp_path, "--config-dir", ".", "+experiment=mine")
    assert status == 1 and message in output and "Traceback" not in output, output


@pytest.mark.parametrize(
    "path",
    ["~/books", "books (1)/x.txt", "bücher", "lang=en/*.jsonl", "part-[0-3].txt", "2024", "it's", "a\\b"],
)
def test_a_path_is_taken_as_it_is_typed(path):
    cfg = compose(for_hydra(["data=text", f"data.path={path}"]))
    assert cfg.data.path == str(Path(path).expanduser().absolute())


def test_flags_may_stand_between_overrides_and_commas_still_sweep():
    typed = ["seed=1", "-m", "data.path=a,b", "-cd", "lr=1/conf", "~hydra/output"]
    assert for_hydra(typed) == ["seed=1", "data.path=a,b", "~hydra/output", "-m", "-cd", "lr=1/conf"]


def test_each_of_hydras_flags_is_let_through():
    flags = list(get_args_parser()._option_string_actions)
    assert for_hydra(flags) == flags and "--multirun" in flags


def test_a_count_may_be_typed_as_a_power_of_ten():
    cfg = compose(["trainer.steps=1e5", "optim.lr=1.0"])
    assert (repr(cfg.trainer.steps), repr(cfg.optim.lr)) == ("100000", "1.0")


@pytest.mark.parametrize("arguments", [["--help"], ["--cfg", "job"]])
def test_help_needs_no_torch(arguments, tmp_path):
    status, output = without_torch(tmp_path, *arguments)
    assert status == 0
    assert ("global_batch=16" if "--help" in arguments else "global_batch: 16") in output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim.lr=nan", "finite"),
        ("optim=adamw optim.momentum=0.5", "is Muon's"),
        ("optim.schedule=cosine optim.decay=0.5", "belongs to optim.schedule=wsd"),
        ("optim.warmup=2.5", "whole number of steps"),
        ("distributed.zero=1", "valid boolean"),
        ("trainer.precision=fp16", "'auto', 'fp32' or 'bf16'"),
        ("model.path=somewhere", "use model=hf"),
        ("trainer.steps=3 trainer.epochs=1", "give only one"),
        ("+model.config.attention_dropout=0.1", "dropout would make results depend on the layout"),
        ("model.aux_loss=0.1", "this model has none"),
        ("trainer.micro_batch=3", r"micro_batch=3 does not fit .* \[1, 2, 4, 8\] do"),
        ("distributed.tp=2", "needs distributed.nproc=2"),
        ("distributed.vpp=2", "needs distributed.pp above 1"),
        ("distributed.nproc=2 distributed.ep=2", "this model is dense"),
        ("distributed.sequence_parallel=true", "needs distributed.tp above 1"),
        ("distributed.nproc=2 distributed.cp=2 data.seq_len=33", "must be a multiple of 2"),
        ("model.vocab_size=100", "set model.vocab_size=2048"),
    ],
)
def test_what_cannot_be_honoured_is_refused(overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tmp_path, *overrides.split())


def test_steps_on_the_command_line_replace_an_experiments_epochs():
    assert compose(["+experiment=smollm2_chat", f"data.path={ROOT}"]).trainer.epochs
    assert (
        compose(["+experiment=smollm2_chat", f"data.path={ROOT}", "trainer.steps=3"]).trainer.epochs is None
    )


def test_credentials_are_not_stored():
    cfg = compose(for_hydra(["data=text", "data.path=https://example.org/a b.txt?token=it's secret"]))
    assert cfg.stored()["data"]["path"] == "https://example.org/a%20b.txt"
    cfg = compose(["data=text", "data.path='https://me:secret@example.org/a.txt?token=secret'"])
    assert cfg.stored()["data"]["path"] == "https://example.org/a.txt"


sizes = st.sampled_from([1, 2, 3, 4])


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 16), sizes, sizes, sizes, sizes, sizes, st.sampled_from([0, 4]))
def test_every_suggested_layout_is_accepted(world, tp, pp, vpp, cp, ep, experts):
    shape = Shape(hidden_size=48, num_hidden_layers=5, num_attention_heads=12, num_experts=experts)

    def choose(**sizes):
        cfg = Config(distributed=DistributedConfig(**sizes), trainer=TrainerConfig(global_batch=24))
        return choose_layout(cfg, shape, world, seq_len=48)

    try:
        chosen = [choose(tp=tp, pp=pp, vpp=vpp, cp=cp, ep=ep)]
    except UserError as error:
        suggestions = [re.findall(r"distributed\.(\w+)=(\d+)", line) for line in str(error).split("\n  ")[1:]]
        chosen = [choose(**{name: int(size) for name, size in sizes}) for sizes in suggestions]
    for layout in chosen:
        assert layout.dp * layout.tp * layout.pp * layout.cp == world
        assert sum(layout.stage_layers(5)) == 5
        assert min(layout.stage_layers(5)) >= 1
