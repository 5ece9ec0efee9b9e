"""Exports under the real transformers 4. HYDRATRON_TRANSFORMERS_4 names a folder that it is installed in."""

import json
import os

import pytest
import torch

from hydratron.checkpoint.export import export
from tests.support import FAMILIES, SMALL_MODEL, awkward_model, command, reference_loss, train

KNOWN = [name for name in FAMILIES if "qwen3_5" not in name]
CHECK = """
import json, pathlib, sys, torch, transformers
assert transformers.__version__.startswith("4.")
root, ids = pathlib.Path(sys.argv[1]), torch.tensor([json.loads(sys.argv[2])])
load = transformers.AutoModelForCausalLM.from_pretrained
models = {folder.name: load(folder, attn_implementation="eager") for folder in root.iterdir()}
losses = {name: model(ids, labels=ids).loss.item() for name, model in models.items()}
tokenizer = transformers.AutoTokenizer.from_pretrained(root / "demo")
print(json.dumps([losses, tokenizer.decode(tokenizer("import os")["input_ids"])]))
"""


@pytest.mark.skipif("HYDRATRON_TRANSFORMERS_4" not in os.environ, reason="transformers 4 is not installed")
def test_every_family_gives_the_same_loss(hf_folder, corpus, tmp_path):
    for name in KNOWN:
        train(
            tmp_path / name, "model=hf", f"model.path={hf_folder(name)}", *corpus.overrides, "trainer.steps=0"
        )
        export(tmp_path / name, tmp_path / "out" / name)
    train(tmp_path / "demo", *SMALL_MODEL[1:], "trainer.steps=0", "trainer.eval_batches=1")
    export(tmp_path / "demo", tmp_path / "out/demo")
    (script := tmp_path / "check.py").write_text(CHECK)
    older = {"PYTHONPATH": os.environ["HYDRATRON_TRANSFORMERS_4"]}
    status, output = command(tmp_path / "out", corpus.train[0], script=script, env=older)
    assert status == 0, output
    losses, text = json.loads(output.splitlines()[-1])
    with torch.no_grad():
        expected = {name: reference_loss(awkward_model(name), corpus.train[:1]).item() for name in KNOWN}
    assert {name: losses[name] for name in KNOWN} == pytest.approx(expected, rel=1e-5)
    assert text == "import os"
