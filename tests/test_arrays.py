import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchlib import arrays


@pytest.mark.parametrize(("elements", "side"), [(10, 2), (1000, 10), (10**6, 100), (10**7, 215)])
def test_the_cube_root_is_rounded(elements, side):
    assert arrays.shared_cube(elements, "float32", "contiguous", 18, "zeros").shape == (side,) * 3


@given(st.sampled_from(arrays.LAYOUTS), st.integers(2, 20), st.integers(2, 60))
def test_both_libraries_see_the_same_layout(layout, stride, side):
    array = arrays.shared_cube(side**3, "float32", layout, stride, (1, 2))
    step = stride if "strided" in layout else 1
    outer = [step * side * side, step * side][:: -1 if "transposed" in layout else 1]
    assert 1 <= array.min() < array.max() <= 2
    assert (
        arrays.as_tensor(array).stride()
        == arrays.as_tensor(array, "meta").stride()
        == (*outer, step)
    )
    assert arrays.traffic(array) == side**3 * min(4 * step, 64)


@pytest.mark.parametrize("axis", [None, 0, 2])
def test_products_neither_underflow_nor_overflow(axis):
    product = arrays.shared_cube(10**7, "float32", "transposed", 1, "near_one").prod(axis)
    assert np.all((product > 0.1) & (product < 10))
