"""The ring, against a link whose copies land as late as they may."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from engine_offload.ring import Load, Ring
from tests.support.guard import LateLink

SLOTS = st.lists(st.integers(0, 2), min_size=1, max_size=9)


class Bench:
    """Load `n` puts the number `n` into its slot."""

    def __init__(self, slots, is_cyclic):
        self.memory, self.link = torch.zeros(3, 1, dtype=torch.uint8), LateLink()
        self.loads = [
            Load(slot, [(self.memory[slot], self.memory.new_tensor([number]))])
            for number, slot in enumerate(slots)
        ]
        self.ring = Ring(self.loads, self.link, is_cyclic=is_cyclic)
        self.ring.rewind()

    def forward(self, order):
        """Returns how many loads had not been sent before they were needed."""
        late = 0
        for number in order:
            load, sent = self.loads[number], self.ring.sent_bytes
            self.ring.acquire(load)
            late += self.ring.sent_bytes - sent
            assert self.memory[load.slot] == number
            self.ring.release(load)
        return late

    def finish(self):
        self.ring.rewind()
        self.ring.join()
        assert not self.link.on_the_way
        return self.memory.clone()


@given(SLOTS)
def test_in_order_each_load_is_sent_once_and_ahead_of_time(slots):
    bench = Bench(slots, is_cyclic=True)
    at_rest, sent = bench.finish(), bench.ring.sent_bytes
    for turn in range(1, 4):
        assert bench.forward(range(len(slots))) == 0
        assert bench.ring.sent_bytes == sent + turn * len(slots)
        assert bench.finish().equal(at_rest)


@given(SLOTS)
def test_a_ring_that_is_not_cyclic_sends_nothing_past_its_end(slots):
    bench = Bench(slots, is_cyclic=False)
    assert bench.forward(range(len(slots))) == 0
    assert (bench.ring.sent_bytes, len(bench.link.on_the_way)) == (len(slots), 0)


@given(SLOTS, st.data())
def test_any_order_is_right_and_ends_as_it_began(slots, data):
    bench = Bench(slots, is_cyclic=True)
    at_rest = bench.finish()
    for _ in range(2):
        bench.forward(data.draw(st.lists(st.integers(0, len(slots) - 1))))
        assert bench.finish().equal(at_rest)
