"""`flops.count` on models that can't run on the meta device."""

import torch
from torch import nn

from benchlib import flops


class UsesNumPy(nn.Linear):
    def forward(self, x):
        x.numpy()
        return super().forward(x)


def test_a_model_that_uses_numpy_is_counted():
    assert flops.count(UsesNumPy(4, 3), torch.ones(2, 4)).flops == 48


def test_a_lazy_model_is_counted_and_stays_lazy():
    model = nn.LazyLinear(3)
    assert flops.count(model, torch.ones(2, 4)).flops == 48
    assert model.has_uninitialized_params()


def test_a_slice_does_not_count_the_bytes_of_the_whole_dataset():
    batch = torch.ones(1000, 4)[:2]
    assert flops.count(UsesNumPy(4, 3), batch).bytes == flops.count(nn.Linear(4, 3), batch).bytes


def test_counting_draws_no_random_numbers():
    model = nn.Sequential(UsesNumPy(4, 3), nn.Dropout())
    state = torch.get_rng_state()
    flops.count(model, torch.ones(2, 4))
    assert torch.equal(torch.get_rng_state(), state)
