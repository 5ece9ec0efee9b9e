"""An override changes what it names and nothing else, and the config names the tokens that it trains with."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from hydratron.checkpoint.export import export
from hydratron.config.schema import ModelConfig
from hydratron.errors import UserError
from hydratron.model.description import describe
from tests.chat.chats import letter_tokenizer
from tests.support import FAMILIES, awkward_model, exported, reference_loss, train

LLAMA3 = FAMILIES["llama"][1]["rope_parameters"]
YARN = {"rope_type": "yarn", "factor": 4.0}
ROPE = "+model.config.rope_parameters"
TRAINED = "original_max_position_embeddings"


def overridden(folder, **overrides):
    return describe(ModelConfig(kind="hf", path=str(folder), pretrained=True, config=overrides), folder).arch


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ({"rope_theta": 900.0}, LLAMA3 | {"rope_theta": 900.0}),
        ({"factor": 32.0}, LLAMA3 | {"factor": 32.0}),
        (YARN, YARN | {"rope_theta": 500.0, TRAINED: 64}),
        ({"type": "linear", "factor": 2.0}, {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}),
        ({"rope_type": "default"}, {"rope_type": "default", "rope_theta": 500.0}),
    ],
)
def test_a_part_of_rope_parameters_keeps_the_rest(spelling, override, expected, hf_folder, tmp_path):
    fields = json.loads((hf_folder("llama") / "config.json").read_text())
    if spelling == "rope_scaling":
        fields["rope_scaling"] = fields.pop("rope_parameters")
        fields["rope_theta"] = fields["rope_scaling"].pop("rope_theta")
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert overridden(tmp_path, rope_parameters=override, max_position_embeddings=256).rope == expected


@pytest.mark.parametrize(
    ("name", "overrides", "windows"),
    [
        ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, (None, 4)),
        ("qwen2", {"sliding_window": 3}, (None, 3)),
        ("qwen2", {"max_window_layers": 0}, (7, 7)),
        ("qwen2", {"use_sliding_window": False}, (None, None)),
        ("qwen2", {"sliding_window": None}, (None, None)),
        ("qwen2", {"num_hidden_layers": 3}, (None, 7, 7)),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}, (5, None)),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 4}, (4, 4)),
    ],
)
def test_the_sliding_window_of_a_saved_model_can_be_changed(name, overrides, windows, hf_folder):
    assert (
        tuple(layer.attention.window for layer in overridden(hf_folder(name), **overrides).layers) == windows
    )


@pytest.mark.parametrize("field", ["num_experts", "num_local_experts"])
def test_an_override_wins_over_its_other_name(field, hf_folder):
    assert overridden(hf_folder("qwen3_moe"), **{field: 6}).layers[0].mlp.count == 6


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sliding_window": 4}, "without a sliding window.*use_sliding_window=true"),
        ({"sliding_window": 4, "use_sliding_window": True}, "max_window_layers"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types holds 'sliding_attention'"),
        ({"rope_parameters": {"theta": 5.0}}, "which takes rope_theta"),
        ({"rope_parameters": {"rope_type": "default", "factor": 2.0}}, "factor means nothing"),
    ],
)
def test_an_override_without_effect_is_refused(overrides, message, hf_folder):
    with pytest.raises(UserError, match=message):
        overridden(hf_folder("qwen3"), **overrides)


def test_the_context_is_extended_through_init_from(small, corpus, tmp_path):
    parent = [*small, f"{ROPE}.rope_theta=70.0", "model.config.max_position_embeddings=12", "optim.lr=0.03"]
    train(tmp_path / "parent", *parent)
    child = [
        f"checkpoint.init_from={tmp_path}/parent",
        "model.config.max_position_embeddings=48",
        "optim.lr=0",
    ]
    longer = [*parent, *child, f"{ROPE}.rope_type=yarn", f"{ROPE}.factor=4.0"]
    train(tmp_path / "child", *longer, "trainer.stop_at=2")
    rows = train(tmp_path / "child", *longer)

    export(tmp_path / "parent", tmp_path / "short")
    rope = YARN | {"rope_theta": 70.0, TRAINED: 12}
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "short", rope_parameters=rope)
    assert rows[-1]["val/loss"] == pytest.approx(reference_loss(model, corpus.validation).item(), rel=1e-5)
    export(tmp_path / "child", tmp_path / "long")
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "long").config
    assert (config.rope_parameters, config.max_position_embeddings) == (rope, 48)
    with pytest.raises(UserError, match=r"rope\.rope_theta: 70\.0 -> 10000"):  # the parent's is left out
        train(tmp_path / "forgetful", *small, *child)


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_another_tokenizer_brings_its_own_special_ids(has_tokenizer, tmp_path):
    fields = FAMILIES["llama"][1] | {"vocab_size": 3000, "pad_token_id": 65, "eos_token_id": 2999}
    awkward_model(("llama", fields)).save_pretrained(source := tmp_path / "source")
    if has_tokenizer:
        letter_tokenizer().save_pretrained(source)
    (tmp_path / "a.txt").write_text("a1a2a3a" * 99)
    run = ["model=hf", f"model.path={source}", "model.pretrained=false", "model.vocab_size=2048"]
    run += ["data=text", f"data.path={tmp_path}/a.txt", "data.tokenizer=demo", "data.seq_len=16"]
    embeddings = []
    for steps in 0, 1:
        train(tmp_path / "run", *run, "optim.weight_decay=0", f"trainer.steps={steps}")
        embeddings.append(exported(tmp_path / "run")["model.embed_tokens.weight"][65])
    export(tmp_path / "run", out := tmp_path / "out")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    assert tokenizer.decode(65) == "a" and not embeddings[0].equal(embeddings[1])
    for config in model.config, model.generation_config:
        assert (config.eos_token_id, config.bos_token_id, config.pad_token_id) == (0, None, None)
