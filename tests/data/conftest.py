import pytest

from hydratron.config.data import DataConfig
from hydratron.data import Corpus, load_tokenizer


@pytest.fixture(scope="session")
def demo_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("demo-cache"))


@pytest.fixture(scope="session")
def tokenizer(demo_cache):
    return load_tokenizer("demo", demo_cache)


@pytest.fixture
def open_corpus(tmp_path):
    """Opens corpora that share this test's own cache, and closes them afterwards."""
    opened = []

    def open_corpus(kind, path=None, *, tokenizer=None, vocab_size=100_000, seed=0, **options):
        options = {"cache_dir": str(tmp_path / ".cache"), "workers": 1, "path": path} | options
        options |= {name: str(options[name]) for name in ("path", "val_path", "root") if options.get(name)}
        cfg = DataConfig(kind=kind, **options)
        opened.append(Corpus(cfg, tokenizer=tokenizer, vocab_size=vocab_size, seed=seed))
        return opened[-1]

    yield open_corpus
    for corpus in opened:
        corpus.close()
