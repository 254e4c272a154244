from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from engine.kernels import PagedCache, TokenLayout, load_kernels
from engine.kernels.cpu.recording import Recording


def test_a_replay_on_new_inputs_equals_a_fresh_call_on_any_thread():
    kernels, generator = load_kernels("numba"), torch.Generator().manual_seed(0)
    table, weight = torch.randn(2, 50, 48, generator=generator)
    ids = torch.zeros(19, dtype=torch.int32)

    def call():
        """Kernels with and without scratch, between views, copies, in-place and many-result operations."""
        x = table.index_select(0, ids).half().float()
        total = torch.zeros_like(x)
        total += x
        gate, up = kernels.linear(total, weight, True).chunk(2, dim=1)
        values, indices = up.T.reshape(-1).view(25, 19).T.sort()
        return kernels.gated_activation(torch.cat([gate, values + indices], 1), "silu")[:, 1:]

    recording = Recording(call)
    for _ in range(3):
        ids.random_(50, generator=generator)
        expected = call()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(recording.replay).result()
        assert torch.equal(recording.output, expected)


def test_a_replay_still_refuses_a_block_outside_the_cache():
    zero, one_tile = torch.zeros(1, dtype=torch.int32), torch.tensor([[0, 1, 0, 0]], dtype=torch.int32)
    cache = PagedCache(*torch.ones(2, 1, 1, 4, 8), blocks=zero.clone(), table_starts=zero)
    layout, q = TokenLayout(zero, zero, one_tile, one_tile[:0], zero + 1), torch.ones(1, 1, 8)
    recording = Recording(lambda: load_kernels("numba").attention(q, cache, layout, 1.0, None, None))
    cache.blocks[0] = 1
    with pytest.raises(IndexError, match="block table"):
        recording.replay()
    cache.blocks[0] = 0
    cache.values.fill_(3)
    recording.replay()
    assert recording.output.tolist() == [[3] * 8]
