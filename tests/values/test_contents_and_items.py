import pickle
from collections.abc import MutableMapping

import pytest
import torch

from benchlib.values.contents import Contents
from benchlib.values.item_copies import ItemKeeper


class Image(torch.Tensor):
    pass


def test_the_values_of_a_tensor_subclass_are_read():
    one, same, other = (Contents(torch.full((3,), x).as_subclass(Image)) for x in (1, 1, 2))
    assert one.equals(same) and not one.equals(other) and not one.hides_values


def test_a_value_too_deep_to_pickle_is_not_rebuilt_as_something_else():
    chain = []
    for _ in range(20_000):
        chain = [chain]
    contents = Contents(chain, restorable=True)
    assert contents.equals(Contents(chain)) and not contents.is_restorable
    with pytest.raises(pickle.UnpicklingError):
        contents.rebuild()


class Batch(MutableMapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


def test_saving_an_item_leaves_the_users_own_mapping_alone():
    x = torch.ones(2)
    batch, keeper = Batch(x=x), ItemKeeper()
    saved = keeper.save(batch)
    assert batch["x"] is x
    x.zero_()
    assert keeper.resolve(saved)["x"].tolist() == [1, 1] and batch["x"] is x
