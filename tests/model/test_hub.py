"""The hub as a cluster uses it, against a stand-in, and the tokenizer files that travel with a model."""

import json
import pydoc_data.topics
import shutil

import pytest
import sentencepiece
from safetensors.torch import load_file
from transformers import AutoTokenizer

from hydratron import api
from hydratron.checkpoint.export import export
from hydratron.errors import UserError
from tests.documents import documents_loss, write_documents
from tests.local_hub import local_hub
from tests.support import (
    FAMILIES,
    QUIET,
    ROOT,
    awkward_model,
    command,
    finish,
    hydratron,
    read_metrics,
    start,
    train,
)
from tests.survey.checks import small_model
from tests.survey.shrinking import small_fields

NAME = "someone/model"
OWN_MACHINE = """
import os, pathlib
os.environ |= {"HF_HOME": os.environ["HF_HOME"] + os.environ["RANK"], "LOCAL_RANK": "0"}
if os.environ["RANK"] == "1":
    pathlib.Path.exists = lambda path: "home0" not in path.parts and os.path.exists(path)
"""


@pytest.fixture
def hub(hf_folder, tmp_path):
    """The job's overrides, its environment, the requests, and the loss that the revision v2 must give."""
    corpus = write_documents(tmp_path)
    second = shutil.copytree(hf_folder("qwen3"), tmp_path / "v2")
    shutil.copytree(tmp_path / "tokenizer", second, dirs_exist_ok=True)
    run = [
        "model=hf",
        f"model.path={NAME}",
        *QUIET,
        *corpus.overrides,
        "data.tokenizer=null",
        "trainer.steps=0",
    ]
    loss = pytest.approx(documents_loss(awkward_model("qwen3"), corpus.validation).item(), rel=1e-5)
    with local_hub(NAME, {"main": hf_folder("llama"), "v2": second}) as (address, requests):
        env = {
            "HF_ENDPOINT": address,
            "HF_HOME": f"{tmp_path}/home",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_ETAG_TIMEOUT": "1500000000",  # as some mirrors need
            "NO_PROXY": "127.0.0.1",
        }
        yield [*run, f"run_dir={tmp_path}/run"], env, requests, loss


def test_a_job_asks_the_hub_no_more_than_one_rank_does(hub, tmp_path):
    (run, env, requests, loss), counts = hub, []
    for ranks in 1, 4:
        own = [f"run_dir={tmp_path}/{ranks}", f"distributed.nproc={ranks}", "model.revision=v2"]
        status, output = command(*run, *own, env=env | {"HF_HOME": f"{tmp_path}/home{ranks}"})
        assert status == 0, output
        assert read_metrics(tmp_path / str(ranks))[0]["val/loss"] == loss
        counts.append(sorted(requests))
        requests.clear()
    assert counts[0] == counts[1]


def test_each_machine_with_its_own_cache_gets_the_same_commit(hub, tmp_path):
    run, env, _, loss = hub
    (script := tmp_path / "train.py").write_text(OWN_MACHINE + (ROOT / "train.py").read_text())
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    torchrun += " --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    status, output = finish(
        start(*run, "model.revision=v2", script=script, launcher=torchrun.split(), env=env)
    )
    assert status == 0, output
    assert read_metrics(tmp_path / "run")[0]["val/loss"] == loss
    assert len(list(tmp_path.glob("home?/hub/*/snapshots/*/model.safetensors"))) == 2


def test_prepare_fetches_all_that_an_offline_machine_needs(hub, tmp_path):
    run, env, requests, loss = hub
    offline = env | {"HF_HUB_OFFLINE": "1"}
    status, output = hydratron("prepare", *run, "model.revision=v3", env=env)
    assert status == 1 and "no branch, tag or commit 'v3'" in output, output
    for fetched_so_far in "plan", "prepare":  # the first leaves out the weights
        status, output = command(*run, "model.revision=v2", env=offline)
        assert status == 1 and "`hydratron prepare`" in output and "Traceback" not in output, output
        status, output = hydratron(fetched_so_far, *run, "model.revision=v2", env=env)
        assert status == 0, output
    requests.clear()
    status, output = command(*run, "model.revision=v2", env=offline)
    assert status == 0 and not requests, output
    assert read_metrics(tmp_path / "run")[0]["val/loss"] == loss


def test_a_folder_has_no_revision(hf_folder, tmp_path):
    with pytest.raises(UserError, match="is a folder; drop it"):
        train(tmp_path, "model=hf", f"model.path={hf_folder('llama')}", "model.revision=main")


@pytest.mark.parametrize("settings", [None, '{"tokenizer_class": "LlamaTokenizer", "legacy": false}'])
def test_a_sentencepiece_folder_trains_and_its_file_is_exported(settings, tmp_path):
    fields = FAMILIES["llama"][1] | {"vocab_size": 400, "pad_token_id": None}
    awkward_model(("llama", fields)).save_pretrained(source := tmp_path / "model")
    (text := tmp_path / "a.txt").write_text(pydoc_data.topics.topics["execmodel"])
    options = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "minloglevel": 2,
    }
    sentencepiece.SentencePieceTrainer.train(
        input=text, model_prefix=source / "tokenizer", vocab_size=400, **options
    )
    if settings:
        (source / "tokenizer_config.json").write_text(settings)
    run = ["model=hf", f"model.path={source}", "data=text", f"data.path={text}", "data.seq_len=16"]
    train(tmp_path / "run", *run, "trainer.steps=2", "trainer.stop_at=1")
    original = (source / "tokenizer.model").read_bytes()
    shutil.rmtree(source)
    train(tmp_path / "run", *run, "trainer.steps=2")
    export(tmp_path / "run", out := tmp_path / "out")
    assert (out / "tokenizer.model").read_bytes() == original
    sentence = "Names refer to objects, and a Größe is none."
    expected = sentencepiece.SentencePieceProcessor(model_proto=original).encode(sentence)
    for tokenizer in AutoTokenizer.from_pretrained(out), api.load_tokenizer(tmp_path / "run"):
        assert tokenizer.encode(sentence, add_special_tokens=False) == expected


def test_prepare_fetches_the_shards_that_the_index_names_unless_the_model_is_refused(corpus, tmp_path):
    for name, changes in ("main", {}), ("encoder", {"is_decoder": False}):
        small_model(small_fields("bert") | changes).save_pretrained(tmp_path / name)
        shard = (tmp_path / name / "model.safetensors").rename(tmp_path / name / f"{name}.safetensors")
        index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
        (tmp_path / name / "model.safetensors.index.json").write_text(json.dumps(index))
    with local_hub(NAME, {name: tmp_path / name for name in ("main", "encoder")}) as (address, _):
        env = {"HF_ENDPOINT": address, "HF_HOME": f"{tmp_path}/home", "NO_PROXY": "127.0.0.1"}
        for revision, expected in ("encoder", "not causal"), ("main", "weights are ready"):
            run = "model=hf", f"model.path={NAME}", f"model.revision={revision}", *corpus.overrides
            assert expected in hydratron("prepare", *run, env=env | {"HF_HUB_DISABLE_TELEMETRY": "1"})[1]
    assert [path.name for path in tmp_path.glob("home/hub/*/snapshots/*/*.safetensors")] == [
        "main.safetensors"
    ]
