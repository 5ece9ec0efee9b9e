import os

import pytest

pytest.register_assert_rewrite("tests.support")

from hydratron.engine.env import import_megatron  # noqa: E402
from tests import support  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test touches the user's cache or wandb account, and only the GPU tests see a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HYDRATRON_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("WANDB_MODE", "offline")
        patch.delenv("WANDB_API_KEY", raising=False)
        yield


def pytest_configure(config):
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # A mirror may ask for years, which overflows in the tests' own downloads.
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 10), 3600))
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # workers' spinning threads would starve each other
    import_megatron()  # before a test module does, as older releases load only this way on a new torch


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return support.write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def small(corpus):
    """Overrides for a quick run of a small Llama."""
    return [*corpus.overrides, *support.SMALL_MODEL, "trainer.steps=6"]


@pytest.fixture(scope="session")
def hf_folder(tmp_path_factory):
    """Gives the folder of one of `support.FAMILIES`."""
    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            support.awkward_model(name).save_pretrained(root / name)
        return root / name

    return folder
