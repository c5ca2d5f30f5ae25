import pytest

from benchlib import InputError, grid
from benchlib.timing.request import check_request


def test_several_set_ups_need_a_benchmark_axis():
    with pytest.raises(InputError, match=r"grid\(benchmark=\['a', 'b'\]\)"):
        check_request({"a": list, "b": list}, [{}])


def test_the_name_of_a_set_up_must_be_a_string():
    with pytest.raises(InputError, match="must be a string, not 1"):
        check_request({1: list, 2: list}, grid(benchmark=[1, 2]))
