import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hydratron.data import prepare
from hydratron.data.cache.worker import Worker
from hydratron.errors import UserError
from hydratron.system import remove_abandoned_drafts
from tests.data.corpora import numbered_rows, take, write_falcon, write_shards

# A trainer in small: it catches the signals that ask it to stop, and goes on to finish its step.
TRAINER = """
import signal, sys
from hydratron.config.data import DataConfig
from hydratron.data import Corpus
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
cfg = DataConfig(kind="falcon", path=sys.argv[1], cache_dir=sys.argv[2], seq_len=1000)
batch = next(Corpus(cfg, vocab_size=9, seed=0).stream(2))
print(batch.tokens.sum(), {"torch", "megatron", "transformers", "pyarrow"} & set(sys.modules))
"""


def entries(tmp_path):
    return sorted(tmp_path.glob(".cache/shards/*/*/entry"))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return value


@pytest.fixture
def converting(tmp_path):
    """A trainer in a process group of its own, and its worker, frozen in the middle of writing an entry."""
    meta = write_shards(tmp_path, [[[1] * 1000] * 10_000, [[1] * 1000]])
    command = [sys.executable, "-c", TRAINER, meta, tmp_path / ".cache"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as trainer:
        try:
            wait_for(lambda: list(tmp_path.glob(".cache/shards/*/*/*.tmp")))
            (worker,) = psutil.Process(trainer.pid).children()
            worker.suspend()
            yield trainer, worker
        finally:
            trainer.kill()


def test_signals_to_the_whole_group_do_not_disturb_a_conversion(converting):
    trainer, worker = converting
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        os.killpg(trainer.pid, number)
    worker.resume()
    assert trainer.communicate()[0] == "2000 set()\n"


def test_a_worker_ends_with_its_killed_parent_and_blocks_no_restart(tmp_path, converting, open_corpus):
    trainer, worker = converting
    trainer.kill()
    trainer.wait()
    worker.resume()

    def ended():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(ended)
    assert take(open_corpus("falcon", tmp_path / "meta.json").stream(1), 1) == [[1] * 1000]
    assert not list(tmp_path.glob(".cache/shards/*/*/*.tmp"))


def test_a_draft_outlives_a_conversion_that_the_lock_did_not_keep_out(
    tmp_path, converting, open_corpus, monkeypatch
):
    trainer, worker = converting
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # as on another node of some file systems
    assert take(open_corpus("falcon", tmp_path / "meta.json", seq_len=1000).stream(1), 1) == [[1] * 1000]
    worker.resume()
    assert trainer.communicate()[0] == "2000 set()\n"


def test_another_machines_draft_is_removed_only_when_it_is_old(tmp_path):
    for name, age in ("fresh", 3600), ("old", 2 * 24 * 3600):
        (path := tmp_path / f".{name}.4194305.elsewhere.example.tmp").touch()
        os.utime(path, (time.time() - age,) * 2)
    remove_abandoned_drafts(tmp_path)
    assert [path.name[:6] for path in tmp_path.iterdir()] == [".fresh"]


def test_ranks_that_start_together_convert_each_shard_once(tmp_path, open_corpus, monkeypatch):
    meta, converted, convert = write_falcon(tmp_path, [2, 2, 2, 2, 1]), [], Worker.convert
    monkeypatch.setattr(
        Worker, "convert", lambda self, job: converted.append(job.folder) or convert(self, job)
    )
    with ThreadPoolExecutor(4) as ranks:
        shares = list(
            ranks.map(lambda rank: take(open_corpus("falcon", meta).stream(8, rank, 4), 1), range(4))
        )
    assert len({row[0] for share in shares for row in share}) == 8
    assert len(converted) == len(set(converted)) == 5


def test_conversion_runs_one_window_ahead_and_prepare_does_the_rest(tmp_path, open_corpus):
    meta = write_falcon(tmp_path, [3] * 20)
    with open_corpus("falcon", meta, window=2) as corpus:
        next(corpus.stream(1))
        wait_for(lambda: len(entries(tmp_path)) >= 6)  # validation, two windows and one shard to borrow from
    assert prepare(open_corpus("falcon", meta, workers=2)) == (20, 14, 240)
    for damaged in entries(tmp_path):
        damaged.write_bytes(damaged.read_bytes()[:-3])
    # Opening the corpus converts the validation shard again, to learn the rows' length.
    assert prepare(open_corpus("falcon", meta)) == (20, 19, 240)


def test_a_rewritten_source_of_the_same_size_and_time_misses_the_cache(tmp_path, open_corpus):
    meta, path = write_falcon(tmp_path, [1, 1]), tmp_path / "00.pkl"
    assert take(open_corpus("falcon", meta).stream(1), 1) == numbered_rows(0, 1)
    before = path.stat()
    path.write_bytes(pickle.dumps(numbered_rows(5, 1)))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert take(open_corpus("falcon", meta).stream(1), 1) == numbered_rows(5, 1)


def test_a_file_that_goes_missing_during_a_run_is_named(tmp_path, open_corpus):
    corpus = open_corpus("falcon", write_falcon(tmp_path, [1, 1]), seq_len=4)
    (tmp_path / "00.pkl").unlink()
    assert corpus.stream(1).state_dict()["drawn"] == [0]  # a checkpoint can still be saved
    with pytest.raises(UserError, match=r"00\.pkl was changed or removed"):
        next(corpus.stream(1))


def test_the_cache_follows_the_environment_and_an_unusable_one_is_named(tmp_path, open_corpus, monkeypatch):
    meta = write_falcon(tmp_path, [1, 1])
    monkeypatch.delenv("HYDRATRON_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert open_corpus("falcon", meta, cache_dir=None, seq_len=4).cache.root == tmp_path / "hydratron"
    monkeypatch.setenv("HYDRATRON_CACHE", str(meta / "below-a-file"))
    with pytest.raises(UserError, match=r"below-a-file.*data\.cache_dir"):
        open_corpus("falcon", meta, cache_dir=None)
