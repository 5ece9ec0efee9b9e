"""The user's attention, MLP and norm, against the same modules inside a transformers model."""

import sys

import pytest
import torch

from examples.dynamic_tanh import DynamicTanh
from examples.gated_attention import GatedAttention
from hydratron import api
from hydratron.checkpoint.export import export
from hydratron.cli.commands import generate
from hydratron.errors import UserError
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
from tests.support import SMALL_MODEL, assert_same_numbers, awkward_model, layout, reference_loss, train

GATED = "model.attention._target_=gated_attention.GatedAttention"
SHIFTED = "model.mlp._target_=ideas.ShiftedMlp"


class GatedInTransformers(GatedAttention):
    def forward(self, hidden_states, position_embeddings, **_):
        return super().forward(hidden_states, position_embeddings)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("nproc=1", "nproc=4 tp=2 cp=2 trainer.recompute=true"),
        ("nproc=2 tp=2 sequence_parallel=false", "nproc=4 pp=2 zero=true overlap=true"),
    ],
)
def test_an_attention_and_a_norm_equal_plain_torch(first, then, hf_folder, corpus, tmp_path):
    run = [*run_on(hf_folder("llama"), corpus), *sgd(0.1), EXAMPLES, GATED, "model.attention.layers=[1]"]
    rows = in_two_starts(
        tmp_path, [*run, "model.norm={_target_: dynamic_tanh.DynamicTanh, alpha: 2}"], first, then
    )

    model = awkward_model("llama")
    replaced = {"model.layers.1.self_attn": GatedInTransformers(model.config)}
    replaced |= {name: DynamicTanh(32, 2) for name, _ in model.named_modules() if name.endswith("norm")}
    for name, module in replaced.items():
        module.load_state_dict(model.get_submodule(name).state_dict(), strict=False)
        model.set_submodule(name, module)
    assert_follows(rows, plain_torch(model, [torch.optim.SGD(model.parameters(), 0.1)], corpus.train))
    assert_same_weights(tmp_path, model)
    assert rows[0]["train/gate"] == pytest.approx(1)
    assert rows[0]["time/forward/attention"] > 0
    loaded = reference_loss(api.load_model(tmp_path), corpus.validation)
    assert rows[-1]["val/loss"] == pytest.approx(loaded.item(), rel=1e-5)


def test_transformers_own_attention_gives_the_built_in_numbers(hf_folder, corpus, tmp_path):
    run = [*run_on(hf_folder("mistral"), corpus), "optim=muon", "optim.lr=0.01", "optim.eps=1e-3"]
    own = "model.attention._target_=transformers.models.mistral.modeling_mistral.MistralAttention"
    assert_same_numbers(train(tmp_path / "own", *run, own), train(tmp_path / "built-in", *run), 1e-4)


@pytest.mark.parametrize("ranks", ["nproc=4 tp=2 cp=2 zero=true", "nproc=2 tp=2 sequence_parallel=false"])
def test_a_module_that_mixes_positions_and_has_a_loss_follows_one_process(ranks, small, tmp_path):
    run = [*small, "model=moe", IDEAS, SHIFTED, "model.mlp.layers=[0]", "optim=muon", "optim.eps=1e-3"]
    run = [each for each in run if "false" not in ranks or each != "model=moe"]
    rows, expected = train(tmp_path / "split", *run, *layout(ranks)), train(tmp_path / "one", *run)
    assert_same_numbers(rows, expected, 1e-4)
    assert rows[-1]["train/sparsity_loss"] == pytest.approx(expected[-1]["train/sparsity_loss"], rel=1e-4)
    torch.testing.assert_close(
        weights_of(tmp_path / "split"), weights_of(tmp_path / "one"), rtol=0, atol=1e-4
    )


def test_packed_documents_stay_apart_and_the_model_samples(tmp_path, capsys):
    texts = ["one two three", "a b c d e f g", "if x: pass"] * 4
    (tmp_path / "texts.jsonl").write_text("".join(f'{{"text": "{text}"}}\n' for text in texts))
    (tmp_path / "val.jsonl").write_text("".join(f'{{"text": "{text}"}}\n' for text in texts[:3]))
    data = (
        "data=text",
        f"data.path={tmp_path}/texts.jsonl",
        f"data.val_path={tmp_path}/val.jsonl",
        "data.seq_len=32",
    )
    run = [
        *SMALL_MODEL[1:],
        *data,
        "data.isolate_documents=true",
        "trainer.steps=2",
        "trainer.global_batch=2",
    ]
    rows = train(tmp_path / "run", *run, IDEAS, SHIFTED)
    tokenizer = api.load_tokenizer(tmp_path / "run")
    alone = [[*tokenizer(text)["input_ids"], tokenizer.eos_token_id] for text in texts[:3]]
    assert rows[-1]["val/loss"] == pytest.approx(
        reference_loss(api.load_model(tmp_path / "run"), alone).item(), 1e-5
    )

    capsys.readouterr()
    generate.run(tmp_path / "run", "one two", max_tokens=4, temperature=0, seed=0, raw=False)
    assert capsys.readouterr().out.startswith("one two")
    with pytest.raises(UserError, match=r"no class for a model with ideas\.ShiftedMlp"):
        export(tmp_path / "run", tmp_path / "out")
    with pytest.raises(
        UserError, match=r"another model(.|\n)*model\.mlp\._target_: ideas\.ShiftedMlp -> None"
    ):
        train(tmp_path / "run", *run, "trainer.steps=3")


@pytest.mark.parametrize(("family", "slot"), [("gpt2", "attention"), ("gpt2", "mlp"), ("mixtral", "mlp")])
def test_other_families_load_with_a_module_in_place(family, slot, hf_folder, corpus, tmp_path):
    rows = train(
        tmp_path, *run_on(hf_folder(family), corpus), IDEAS, f"model.{slot}._target_=ideas.ShiftedMlp"
    )
    loss = reference_loss(api.load_model(tmp_path), corpus.validation).item()
    assert rows[-1]["val/loss"] == pytest.approx(loss, rel=1e-5)


def test_a_run_loads_with_the_code_that_it_was_trained_with(small, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    source = "from torch import nn\nclass Mine(nn.Module):\n    def forward(self, x): return 9 * x.tanh()\n"
    (path := tmp_path / "my_layer.py").write_text(source)
    rows = train(tmp_path / "run", *small, f"code.dir={tmp_path}", "model.mlp._target_=my_layer.Mine")
    del sys.modules["my_layer"]
    for change in lambda: path.write_text(source.replace("9 *", "")), path.unlink:
        change()
        loss = reference_loss(api.load_model(tmp_path / "run"), corpus.validation).item()
        assert rows[-1]["val/loss"] == pytest.approx(loss, rel=1e-6)


def test_a_description_keeps_tensor_parallelism(small, tmp_path):
    rows = train(
        tmp_path / "own", *small, IDEAS, "model.mlp._target_=ideas.gelu_mlp", *layout("nproc=2 tp=2")
    )
    same = "+model.config.hidden_act=gelu", "model.config.intermediate_size=24"
    assert_same_numbers(rows, train(tmp_path / "config", *small, *same))


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("future", "not causal"),
        ("rows", "one row changes another"),
        ("dropout", "random results"),
        ("tokenwise", "says that it is `tokenwise`"),
        ("buffer", "changes its buffer seen"),
        ("name", "reports 'loss', which is a built-in metric"),
        ("spare", "spare gets no gradient"),
        ("shape", r"must return \[rows, positions, hidden\]"),
        ("none model.mlp.layers=[2]", "the layers are 0 to 1"),
        (
            "future trainer.precision=bf16 model.mlp.layers=[1] distributed.nproc=2 distributed.pp=2",
            "not causal",
        ),
    ],
)
def test_refusals_come_before_the_first_step(flaw, message, small, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tmp_path, *small, IDEAS, "model.mlp._target_=ideas.Flawed", *f"model.mlp.flaw={flaw}".split())
    assert not (tmp_path / "run.json").exists()
