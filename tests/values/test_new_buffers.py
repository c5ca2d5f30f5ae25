import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchlib.results.records import Writes
from benchlib.values.contents import Contents
from benchlib.values.new_buffers import in_new_buffers

SIDE = 200
forward_slices = st.builds(slice, st.integers(0, 9), st.integers(10, SIDE), st.integers(1, 7))


def moved(*values, is_fork=True, **writes):
    return in_new_buffers(values, Writes(**writes), is_fork, random.Random(0))


@given(st.tuples(forward_slices, forward_slices), st.booleans(), st.booleans())
def test_views_of_a_tensor_move_together_and_come_back(slices, transposed, in_inference_mode):
    with torch.inference_mode(in_inference_mode):
        whole = torch.randn(SIDE, SIDE)
        view = whole[slices].T if transposed else whole[slices]
    before, address, distance = Contents([whole, view]), whole.data_ptr(), view.storage_offset()
    with moved(whole, view, is_fork=False) as addresses:
        assert addresses == {whole.data_ptr()} != {address}
        assert view.data_ptr() == whole.data_ptr() + 4 * distance
        assert before.equals(Contents([whole, view]))
    assert whole.data_ptr() == address and before.equals(Contents([whole, view]))


@given(st.tuples(*[st.slices(SIDE)] * 2), st.sampled_from(["f4", ">i2", "c16", "U3"]))
def test_any_view_of_an_array_keeps_its_values_and_its_alignment(slices, dtype):
    view = np.arange(SIDE**2).reshape(SIDE, SIDE).astype(dtype)[slices]
    values, address = view.copy(), view.ctypes.data
    with moved(view):
        assert view.ctypes.data != address and (view.ctypes.data - address) % 64 == 0
        assert np.array_equal(view, values)
    assert view.ctypes.data == address


def test_an_array_and_its_tensor_still_share_their_memory():
    array = np.ones((SIDE, SIDE))
    tensor = torch.from_numpy(array)
    with moved(array, tensor) as addresses:
        assert addresses == {array.ctypes.data} == {tensor.data_ptr()}
        assert tensor.sum() == SIDE**2


def test_a_write_in_the_meantime_is_not_lost():
    tensor = torch.zeros(SIDE, SIDE)
    with moved(tensor, is_fork=False):
        tensor += 1
    assert tensor.all()


@pytest.mark.parametrize(
    ("options", "has_unseen_view", "moves"),
    [
        ({}, True, True),
        ({"large_arrays": True}, False, True),
        ({"large_arrays": True}, True, False),
        ({"large_arrays": True, "is_fork": False}, False, False),
        ({"large_arrays": True, "past_torch": True}, False, False),
    ],
)
def test_memory_that_is_written_moves_only_if_no_reader_stays(options, has_unseen_view, moves):
    tensor = torch.zeros(SIDE, SIDE)
    views = [tensor[0]] if has_unseen_view else []
    with moved(tensor, **options) as addresses:
        assert bool(addresses) == moves, views


@pytest.mark.parametrize(
    "change", [torch.Tensor.neg_, lambda x: x[:2].copy_(x[:2].flip(0)), lambda x: x[-1].add_(1)]
)
def test_the_quick_digest_of_large_data_sees_signs_orders_and_ends(change):
    x = torch.rand((1 << 19) + 5, dtype=torch.float64)
    before = Contents(x)
    assert before.equals(Contents(x.clone()))
    change(x)
    assert not before.equals(Contents(x))
