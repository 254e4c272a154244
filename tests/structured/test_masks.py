from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.api.grammar.mask_index import MaskIndex
from engine.kernels.interface import load_kernels
from engine.runtime.masking import MaskTable
from engine.runtime.transfer import upload

NUM_SLOTS, VOCAB_SIZE, NUM_WORDS = 4, 45, 2
ALLOWED = [None, *([first, 31, 44][: first % 3 + 1] for first in range(7))]


def as_mask(token_ids):
    return token_ids and np.array([sum(1 << id_ for id_ in token_ids)], np.int64).view(np.int32)


@pytest.fixture(scope="module")
def table(device):
    kernels = load_kernels("numba" if device == "cpu" else "triton")
    return MaskTable(NUM_SLOTS, VOCAB_SIZE, SimpleNamespace(device=torch.device(device), kernels=kernels))


@given(st.lists(st.lists(st.sampled_from(ALLOWED), min_size=1, max_size=NUM_SLOTS), max_size=8))
def test_each_sample_keeps_just_its_own_tokens_as_masks_come_and_go(table, device, steps):
    index = MaskIndex(NUM_SLOTS, NUM_WORDS)
    for step in steps:
        logits = torch.ones(len(step), VOCAB_SIZE, device=device)
        table.apply(logits, *upload(logits.device, *index.describe(list(map(as_mask, step))).arrays))
        kept = [np.flatnonzero(row == 1).tolist() for row in logits.cpu().numpy()]
        assert kept == [allowed or list(range(VOCAB_SIZE)) for allowed in step]


def test_a_mask_is_sent_once():
    index, masks = MaskIndex(NUM_SLOTS, NUM_WORDS), list(map(as_mask, ALLOWED[:3])) * 2
    assert [len(index.describe(masks).new_bits) for _ in range(2)] == [3, 0]
