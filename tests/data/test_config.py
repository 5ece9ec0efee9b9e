from pathlib import Path

import pytest
import yaml

import hydratron
from hydratron.config.data import DataConfig
from hydratron.config.redaction import redact
from hydratron.data import needs_tokenizer

WEB = {"kind": "text", "path": "web"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "a.txt"}, "demo data takes no `path`. Choose data=falcon or text or tokens"),
        ({"kind": "text"}, "text data needs a `path`"),
        (WEB | {"root": "a"}, "takes no `root`. Choose data=falcon"),
        (WEB | {"val_path": "a", "val_fraction": 0.1}, "Remove one"),
        (WEB | {"val_path": ""}, "`val_path` is empty"),
        (WEB | {"sources": {"web": WEB}}, "Choose data=blend"),
        (WEB | {"cache_dir": "s3://bucket/cache"}, "cannot be a URL"),
        ({"kind": "tokens", "path": "a", "field": "text"}, "takes no `field`"),
        ({"kind": "blend", "sources": {"web": WEB | {"weight": 0}}}, "a weight above 0"),
        ({"kind": "blend", "sources": {"web": WEB}, "val_path": "a"}, "Set it on one of data.sources"),
        ({"kind": "blend", "sources": {"web": WEB | {"seq_len": 8}}}, "sources.web.seq_len"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        DataConfig(**options)


def test_each_kind_has_a_config_file_that_fits_the_schema():
    needs = {"demo": {}, "blend": {"sources": {"web": WEB}}}
    paths = list((Path(hydratron.__file__).parent / "conf/data").glob("*.yaml"))
    assert len(paths) >= 5
    for path in paths:
        options = DataConfig().model_dump() | yaml.safe_load(path.read_text())
        assert DataConfig(**options | needs.get(path.stem, {"path": "a"})).kind == path.stem


def test_absolute_changes_local_paths_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saved").mkdir()
    sources = {"web": WEB | {"val_path": "s3://bucket/val"}}
    cfg = DataConfig(kind="blend", sources=sources, tokenizer="saved", cache_dir="cache").absolute()
    assert (cfg.tokenizer, cfg.cache_dir) == (f"{tmp_path}/saved", f"{tmp_path}/cache")
    assert (cfg.sources["web"].path, cfg.sources["web"].val_path) == (f"{tmp_path}/web", "s3://bucket/val")
    assert DataConfig(tokenizer="owner/model").absolute().tokenizer == "owner/model"


def test_only_raw_text_that_is_in_use_needs_a_tokenizer():
    tokens = {"kind": "tokens", "path": "a"}
    assert needs_tokenizer(DataConfig()) and not needs_tokenizer(DataConfig(**tokens))
    for weight in (0, 1):
        blend = DataConfig(kind="blend", sources={"a": tokens, "web": WEB | {"weight": weight}})
        assert needs_tokenizer(blend) == bool(weight)


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("url='https://me:p@ss@host/a.txt?sig=x%2F&b=1', next", "url='https://host/a.txt', next"),
        ("s3://KEY:se/cr+et@bucket/a.txt", "s3://bucket/a.txt"),
        ("http://token@host:80/a.txt?t=1: refused", "http://host:80/a.txt: refused"),
        ("http://host:80/a@b.txt", "http://host:80/a@b.txt"),
        ("hf://datasets/owner/name@main/a.txt", "hf://datasets/owner/name@main/a.txt"),
    ],
)
def test_redact(text, clean):
    assert redact(text) == clean
