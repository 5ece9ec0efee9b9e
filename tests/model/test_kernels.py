"""The hand-written and chunked parts against plain torch."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from hydratron.model import head
from hydratron.model.kernels import attention, cpu_attention, matmul
from hydratron.model.kernels.elementwise import Kernels, activate, rms_norm
from hydratron.model.shards import Tile
from tests.support import SMALL_MODEL, assert_same_numbers, gradient_descent, train

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def assert_same_with_gradients(ours, reference, *inputs, **tolerance):
    results = []
    for function in ours, reference:
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        out = function(*leaves)
        weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
        results.append((out, *torch.autograd.grad(out, leaves, weights)))
    torch.testing.assert_close(*results, **tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.06)])
def test_norm_and_swiglu(dtype, tolerance):
    torch.manual_seed(0)
    x, weight = (torch.randn(5, 3, 24) + 0.5).to(dtype), torch.randn(24).to(dtype)
    close = {"rtol": tolerance, "atol": tolerance}
    assert_same_with_gradients(
        lambda x, w: rms_norm(x, w, 0.01), lambda x, w: F.rms_norm(x, [24], w, 0.01), x, weight, **close
    )
    assert_same_with_gradients(
        lambda x: Kernels().activate(x, "silu", True), lambda x: activate(x, "silu", True), x, **close
    )


@quick
@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=4),
    st.none() | st.integers(1, 15),
    st.booleans(),
    st.sampled_from(["plain", "capped", "sinks"]),
    st.sampled_from([3, 4, 9]),
)
def test_attention_equals_a_dense_mask(lengths, window, isolated, kind, value_size):
    torch.manual_seed(0)
    length = sum(lengths)
    q, k, v = (torch.randn(length, 2, *shape) for shape in ((4, 4), (2, 4), (2, value_size)))
    by_row = [lengths, lengths[::-1]] if isolated else [[length]] * 2
    documents = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in by_row])
    behind = torch.arange(length)[:, None] - torch.arange(length)
    allowed = (behind >= 0) & (behind < (window or length)) & (documents[:, :, None] == documents[:, None])

    def dense(q, k, v, sinks):
        k, v = k.repeat_interleave(2, 2), v.repeat_interleave(2, 2)
        scores = torch.einsum("qbhd,kbhd->bhqk", q, k) * 0.3
        scores = (0.5 * (scores / 0.5).tanh() if kind == "capped" else scores).masked_fill(
            ~allowed[:, None], -torch.inf
        )
        sinks = (sinks if kind == "sinks" else sinks - torch.inf)[:, None, None].expand(2, -1, length, 1)
        return torch.einsum("bhqk,kbhd->qbhd", torch.cat([scores, sinks], -1).softmax(-1)[..., :-1], v)

    def ours(q, k, v, sinks):
        scoring = attention.Scoring(
            window, 0.3, 0.5 if kind == "capped" else None, sinks if kind == "sinks" else None
        )
        return (
            attention.attend(q, k, v, scoring, by_row[0] + by_row[1] if isolated else None) + 0 * sinks.sum()
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "WINDOW_QUERIES", 4)
        assert_same_with_gradients(ours, dense, q, k, v, torch.randn(4))


@quick
@given(st.integers(1, 6), st.none() | st.integers(1, 6), st.integers(0, 45), st.integers(0, 45))
def test_a_range_of_elements_is_cut_into_the_right_rectangles(rows, columns, start, stop):
    whole = torch.arange(100).view(10, 10) if columns else torch.arange(10)
    shape, offsets = ((rows, columns), (2, 3)) if columns else ((rows,), (2,))

    def rectangle(tile):
        return whole[tuple(slice(at, at + n) for at, n in zip(tile.offsets, tile.shape, strict=True))]

    tile = Tile((), offsets, shape, start=5)
    flat = torch.cat([torch.full((5,), -1), rectangle(tile).flatten(), torch.full((45,), -1)])
    parts = list(tile.within(start, stop))
    assert [n for part in parts for n in rectangle(part).flatten().tolist()] == [
        n for n in flat[start:stop].tolist() if n >= 0
    ]
    assert all(torch.equal(part.view(flat[start:], start), rectangle(part)) for part in parts)


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_blocked_attention_equals_sdpa(kv_heads):
    torch.manual_seed(0)
    q, k, v = (torch.randn(768, 2, heads, 8).permute(1, 2, 0, 3) for heads in (4, kv_heads, kv_heads))
    sdpa = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    assert_same_with_gradients(
        functools.partial(cpu_attention.causal_attention, scale=8**-0.5), sdpa, q, k, v
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("model", ["model=moe", "data.seq_len=512"])
def test_both_matrix_libraries_give_the_same_numbers(model, tmp_path, monkeypatch):
    runs = []
    for onednn in True, False:
        monkeypatch.setattr(matmul, "_ONEDNN", onednn)
        brief = "trainer.steps=2", "trainer.global_batch=2", "trainer.eval_batches=1"
        runs.append(train(tmp_path / str(onednn), model, *SMALL_MODEL[1:], *brief, *gradient_descent(1)))
    assert_same_numbers(*runs)


def test_the_loss_does_not_depend_on_its_chunks(small, tmp_path, monkeypatch):
    expected = train(tmp_path / "whole", *small)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 32 * 320)
    assert_same_numbers(train(tmp_path / "chunked", *small), expected)


@pytest.mark.slow
def test_compiled_kernels_give_the_same_numbers(small, tmp_path):
    assert_same_numbers(
        train(tmp_path / "fused", *small, "trainer.compile=true"), train(tmp_path / "plain", *small)
    )


def test_a_missing_compiler_is_refused_only_when_it_was_asked_for(small, tmp_path, monkeypatch):
    from hydratron.errors import UserError
    from hydratron.model.kernels.elementwise import choose_kernels

    def broken(function, **_):
        def call(*_):
            raise RuntimeError("no working compiler")

        return call

    monkeypatch.setattr(torch, "compile", broken)
    assert choose_kernels(None, torch.device("cuda")) == Kernels()
    with pytest.raises(UserError, match="no working compiler"):
        train(tmp_path, *small, "trainer.compile=true")
