import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.kernels.layout import LONG_TILE_TOKENS, SHORT_TILE_TOKENS, cut_tiles, max_long_tiles

runs = st.lists(st.tuples(st.integers(0, 200_000), st.integers(1, 20) | st.integers(1, 300)), max_size=12)


@settings(derandomize=True, database=None, deadline=None)
@given(runs, st.integers(0, 40))
def test_tiles_cover_every_row_once_and_fit_a_graph(runs, padding_rows):
    firsts, lengths = np.array(runs, np.int32).reshape(-1, 2).T
    short, long = cut_tiles(firsts, lengths, padding_rows)
    expected = [(sequence, first + i) for sequence, (first, n) in enumerate(runs) for i in range(n)]
    expected += [(-1, None)] * padding_rows
    covered = [
        (row + i, (sequence, position + i if sequence >= 0 else None))
        for row, n, sequence, position in [*short.tolist(), *long.tolist()]
        for i in range(n)
    ]
    assert sorted(covered) == list(enumerate(expected))

    assert short.dtype == long.dtype == np.int32
    assert all(1 <= n <= SHORT_TILE_TOKENS for n in short[:, 1])
    assert all(1 <= n <= LONG_TILE_TOKENS for n in long[:, 1])
    assert len(long) <= max_long_tiles(lengths.sum())
    assert long[:, 3].tolist() == sorted(long[:, 3], reverse=True)
