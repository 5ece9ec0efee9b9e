import logging
import threading
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from hydratron.checkpoint.chunks import StoredTensors, TensorChunk
from hydratron.engine import reader
from hydratron.engine.env import init_env
from hydratron.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def tensors():
    torch.manual_seed(0)
    return {
        "cube": torch.randn(5, 6, 7),
        "transposed": torch.randn(9, 4).T,
        "same size": torch.randn(4, 9),
        "same shape": torch.randn(4, 9),
        "half": torch.randn(300).bfloat16(),
        "flags": torch.rand(9) > 0.5,
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 3),
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Written by torch's own writer."""
    init_env()
    dcp.save(
        {**tensors(), "note": "an object"},
        checkpoint_id=(folder := tmp_path_factory.mktemp("dcp")),
        no_dist=True,
    )
    return folder


def load(folder):
    state = {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in tensors().items()} | {
        "note": ""
    }
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def test_reads_what_torch_wrote(saved):
    state = load(saved)
    assert state.pop("note") == "an object"
    torch.testing.assert_close(state, tensors(), rtol=0, atol=0, check_stride=False)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.data(), st.sampled_from(["cube", "transposed"]), st.sampled_from([8, 100, 1 << 20]), st.booleans())
def test_reads_any_rectangle_in_any_block_size(saved, data, name, block_bytes, converted):
    whole = tensors()[name]
    starts = [data.draw(st.integers(0, size - 1)) for size in whole.shape]
    stops = [data.draw(st.integers(start + 1, size)) for start, size in zip(starts, whole.shape, strict=True)]
    expected = whole[tuple(map(slice, starts, stops))]
    target = torch.zeros(expected.shape, dtype=torch.float64 if converted else torch.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "BLOCK_BYTES", block_bytes)
        StoredTensors(saved).read_into([TensorChunk(name, tuple(whole.shape), tuple(starts), target)])
    assert torch.equal(target.float(), expected)


def test_two_workers_fan_out_two_ways_after_a_second_init(saved, monkeypatch):
    init_env()
    monkeypatch.setenv("MCORE_READER_MAX_WORKERS", "2")
    monkeypatch.setattr(reader, "BLOCK_BYTES", 64)
    threads, read = set(), reader._read_block

    def slow_read(*arguments):
        threads.add(threading.get_ident())
        time.sleep(0.005)
        read(*arguments)

    monkeypatch.setattr(reader, "_read_block", slow_read)
    assert torch.equal(load(saved)["cube"], tensors()["cube"])
    assert len(threads) == 2


def test_a_workers_error_reaches_the_caller(saved, monkeypatch):
    def failing(*_):
        raise OSError("the disk is on fire")

    monkeypatch.setattr(reader, "_read_block", failing)
    with pytest.raises(dcp.CheckpointException, match="the disk is on fire"):
        load(saved)


def test_a_cut_off_file_is_an_error(saved, tmp_path):
    dcp.save(state := {"a": torch.ones(1000)}, checkpoint_id=tmp_path, no_dist=True)
    (tmp_path / "__0_0.distcp").open("r+b").truncate(3000)
    with pytest.raises(dcp.CheckpointException, match="is cut off"):
        dcp.load(state, checkpoint_id=tmp_path, no_dist=True)


def test_a_long_load_shows_progress(saved, monkeypatch, caplog):
    monkeypatch.setattr(reader, "PROGRESS_SECONDS", 0)
    with caplog.at_level(logging.INFO, "hydratron"):
        load(saved)
    assert "loading the checkpoint: 100%" in caplog.text


@pytest.mark.parametrize("value", ["0", "many", "-1"])
def test_a_bad_worker_count_is_refused(value, monkeypatch):
    monkeypatch.setenv("MCORE_READER_MAX_WORKERS", value)
    with pytest.raises(UserError, match="MCORE_READER_MAX_WORKERS"):
        reader.max_workers()
