import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from hydratron.checkpoint import export as exporting
from hydratron.checkpoint.export import export
from hydratron.checkpoint.model_files import model_files
from hydratron.data import load_tokenizer
from hydratron.errors import UserError
from tests.support import FAMILIES, awkward_model, hydratron, layout, train

TEMPLATE = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}"


def test_the_export_keeps_all_that_came_with_the_model(corpus, tmp_path):
    model, tokenizer = awkward_model("qwen2"), load_tokenizer("demo")
    model.resize_token_embeddings(len(tokenizer) + 3, mean_resizing=False)
    model.generation_config = GenerationConfig(eos_token_id=[0, 7], max_new_tokens=11)
    tokenizer.chat_template = TEMPLATE
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    source = ["model=hf", f"model.path={tmp_path / 'model'}", *corpus.overrides]
    train(tmp_path / "run", *source, "trainer.steps=1", "optim.lr=0", *layout("nproc=4 tp=2 pp=2"))

    checkpoint = (tmp_path / "run/checkpoints/step_00000001").rename(tmp_path / "alone")
    (tmp_path / "model").rename(tmp_path / "gone")
    status, output = hydratron("export", checkpoint.name, "out", cwd=tmp_path)
    assert status == 0, output
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert (loaded.generation_config.eos_token_id, loaded.generation_config.max_new_tokens) == ([0, 7], 11)
    again = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (again.chat_template, again("print(1)")) == (TEMPLATE, tokenizer("print(1)"))


@pytest.fixture(scope="module")
def run_dir(hf_folder, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(folder, "model=hf", f"model.path={hf_folder('llama')}", *corpus.overrides, "trainer.steps=0")
    return folder


def test_a_large_model_is_written_in_several_files(run_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "FILE_BYTES", 40_000)
    export(run_dir, tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), awkward_model("llama").state_dict(), rtol=0, atol=0)


def test_rope_is_written_under_the_names_that_transformers_4_reads(run_dir, tmp_path):
    export(run_dir, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["rope_type"]) == (500.0, "llama3")


def test_an_existing_folder_is_never_overwritten(run_dir, tmp_path):
    (tmp_path / "mine.txt").write_text("keep")
    with pytest.raises(UserError, match="not an empty folder"):
        export(run_dir, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_a_damaged_or_absent_checkpoint_is_refused(small, tmp_path):
    with pytest.raises(UserError, match="holds no checkpoint"):
        export(tmp_path, tmp_path / "out")
    train(tmp_path, *small)
    (tmp_path / "checkpoints/step_00000006/__0_0.distcp").open("ab").write(b"x")
    with pytest.raises(UserError, match=r"__0_0\.distcp does not match"):
        export(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("model_type", sorted({model_type for model_type, _ in FAMILIES.values()}))
def test_a_tokenizer_keeps_its_rules_beside_any_family(model_type, tmp_path, caplog):
    tokenizer, text = load_tokenizer("demo"), "The year's  1024 (self.x)\n\n"
    for name, content in model_files(AutoConfig.for_model(model_type), tokenizer, None).items():
        (tmp_path / name).write_bytes(content)
    assert load_tokenizer(str(tmp_path)).encode(text) == tokenizer.encode(text)
    overruled = AutoTokenizer.from_pretrained(tmp_path).encode(text) != tokenizer.encode(text)
    assert ("not AutoTokenizer" in caplog.text) == overruled
