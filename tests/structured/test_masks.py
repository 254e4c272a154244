from hypothesis import given
from hypothesis import strategies as st

from engine.api.grammar.guide import pack_masks

words = st.sampled_from([b"\0\0\0\0", b"\xff\xff\xff\xff", b"\1\0\0\x80"])


@given(st.lists(st.tuples(words, words), min_size=1))
def test_each_sample_gets_its_own_mask_though_many_begin_alike(ends):
    masks = [first + bytes(4000) + last for first, last in ends]
    packed = pack_masks(masks)
    assert [packed.bits[place].tobytes() for place in packed.mask_of] == masks


def test_equal_masks_are_sent_once():
    assert len(pack_masks([b"abcd", b"dcba"] * 9).bits) == 2
