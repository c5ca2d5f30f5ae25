import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from benchlib import InputError
from benchlib.studies.training import Loaders, Loop, batch_size, epochs


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(10))


def test_an_epoch_is_its_start_and_its_further_batches():
    rows = [("loop", "unchanged", 2, 1), ("loop", "workers=2", 1, 2)]
    rows += [("start", "unchanged", 2, 1), ("start", "workers=2", 20, 0.1)]
    table = pd.DataFrame(rows, columns=["part", "setting", "mean_s", "speedup"])
    table = table.assign(low_s=table.mean_s, high_s=table.mean_s)
    table = table.assign(speedup_low=0.99 * table.speedup, speedup_high=1.01 * table.speedup)
    long, short = (epochs.predict(table, "setting", batches) for batches in (101, 6))
    assert long.epoch_s.tolist() == [202, 120]
    assert long.speedup_low[1] == pytest.approx(0.99 * 202 / 120)
    assert epochs.slower_settings_in_words(long) == ""
    assert "workers=2, an epoch takes 108% longer" in epochs.slower_settings_in_words(short)


def test_batches_go_on_past_an_epoch_and_a_stream_keeps_its_workers():
    for dataset in (torch.arange(10), Stream()):
        loaders = Loaders(DataLoader(dataset, 4), [0, 1], None, "cpu")
        batches = loaders.endless("unchanged")
        assert [len(next(batches)) for _ in range(4)] == [4, 4, 2, 4]
        epoch = loaders.shortest_epoch("unchanged")
        assert [len(list(epoch)), len(list(epoch))] == [1, 1]
        assert ("num_workers=1" in loaders.settings) == (not loaders.is_stream)


def test_the_next_batch_size_stays_below_one_that_has_failed():
    table = pd.DataFrame({"batch": [1, 4], "total_bytes": [110.0, 140.0]})
    assert batch_size.next_size(table, 1105, examples=1000) == 98
    assert batch_size.next_size(table, 1105, examples=50) == 50
    assert batch_size.next_size(table, 141, examples=1000) is None
    table.loc[2] = [98, None]
    assert batch_size.next_size(table, 1105, examples=1000) == 88


@pytest.mark.parametrize(("is_pinned", "name"), [(False, "pinned"), (True, "not pinned")])
def test_the_pinning_setting_is_named_for_what_it_does(is_pinned, name):
    loaders = Loaders(DataLoader(torch.arange(10), pin_memory=is_pinned), [0], None, "cuda")
    assert loaders.settings[name] == {"pin_memory": not is_pinned}


def test_a_single_round_gives_an_epoch_no_interval():
    rows = [("loop", "unchanged", 2, 1), ("loop", "workers=2", 1, 2)]
    rows += [("start", "unchanged", 2, 1), ("start", "workers=2", 1, 2)]
    table = pd.DataFrame(rows, columns=["part", "setting", "mean_s", "speedup"])
    ends = ["low_s", "high_s", "speedup_low", "speedup_high"]
    epoch = epochs.predict(table.assign(**dict.fromkeys(ends, float("nan"))), "setting", 9).iloc[1]
    assert epoch.speedup == 2 and pd.isna(epoch.speedup_low) and pd.isna(epoch.speedup_high)


def test_a_sampler_with_its_own_generator_gives_every_variant_the_same_examples():
    own = DataLoader(torch.arange(1000), 4, shuffle=True, generator=torch.Generator())
    loaders = Loaders(own, [0], None, "cpu")
    first = loaders.first_examples("unchanged")
    next(loaders.endless("unchanged"))
    assert loaders.first_examples("unchanged") == first


def test_a_batch_sampler_needs_no_length():
    class Uneven:
        def __iter__(self):
            return iter([[0], [1, 2]])

    for options in ({"batch_sampler": Uneven()}, {"sampler": Uneven(), "batch_size": 1}):
        loaders = Loaders(DataLoader(torch.arange(3), **options), [0], None, "cpu")
        batches = loaders.endless("unchanged")
        assert loaders.batches_in_epoch is None
        assert [next(batches).numel() for _ in range(3)] == [1, 2, 1]


def test_a_stream_still_drops_its_last_batch():
    batches = Loaders(DataLoader(Stream(), 4, drop_last=True), [0], None, "cpu").endless(
        "unchanged"
    )
    assert [len(next(batches)) for _ in range(3)] == [4, 4, 4]


def test_unmeasured_memory_is_not_said_to_exceed_the_budget():
    table = pd.DataFrame({"batch": [1, 4], "total_bytes": float("nan")})
    assert "could not be measured" in batch_size.in_words(table, 1 << 30)


def test_a_batch_without_a_target_is_explained():
    def parts():
        model = torch.nn.Linear(3, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return {
            "model": model,
            "data": torch.ones(8, 3),
            "optimizer": optimizer,
            "loss": torch.dist,
        }

    with pytest.raises(InputError, match="single tensor"):
        Loop(parts, None, batch=2, workers=[0], prefetch=None, device="cpu", seed=0)


def test_a_loader_keeps_its_own_options_and_is_not_tried_twice():
    own = DataLoader(torch.arange(10), num_workers=1, persistent_workers=True)
    own.in_order = False
    loaders = Loaders(own, [0, 1], None, "cpu")
    assert list(loaders.settings) == ["unchanged", "num_workers=0"]
    assert not loaders.shortest_epoch("unchanged").in_order
