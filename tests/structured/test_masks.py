import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from engine.api.grammar.guide import pack_masks

masks = st.lists(st.sampled_from([0, 1, -1, -(2**31)]), min_size=2, max_size=2)


@given(st.lists(st.none() | masks).filter(any))
def test_each_sample_gets_its_own_mask_though_sums_collide(rows):
    samples = [sample for sample, row in enumerate(rows) if row]
    packed = pack_masks(np.array(list(filter(None, rows)), np.int32), samples, len(rows))
    assert packed.bits[packed.mask_of].tolist() == [row or [-1, -1] for row in rows]


def test_equal_masks_are_sent_once():
    assert len(pack_masks(np.array([[1, 2], [4, 0]] * 9, np.int32), list(range(18)), 18).bits) == 3
