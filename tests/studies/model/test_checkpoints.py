"""Checkpoints load as training scripts save them, and run no code."""

import argparse
import collections
import pathlib

import numpy as np
import pytest
import torch
from torch import nn

from benchlib import InputError
from benchlib.studies.model.checkpoints import load_checkpoint


def network():
    return nn.Sequential(collections.OrderedDict(body=nn.Linear(2, 2), norm=nn.BatchNorm1d(2)))


def loaded(tmp_path, content, **options):
    torch.save(content, tmp_path / "w.pt", **options)
    load_checkpoint(model := network(), tmp_path / "w.pt")
    return model.body.weight


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: key.replace("body.", "body._orig_mod."),
        lambda key: f"net.{key}",
        lambda key: f"module.system.backbone._orig_mod.{key}",
    ],
)
def test_wrappers_may_have_changed_the_names(tmp_path, rename):
    trained = network()
    state = {rename(key): value for key, value in trained.state_dict().items()}
    assert torch.equal(loaded(tmp_path, {"state_dict": state}), trained.body.weight)


def test_a_prefix_picks_the_model_unless_there_are_two(tmp_path):
    system = nn.ModuleDict({"net": network(), "loss": nn.CrossEntropyLoss(torch.ones(2))})
    assert torch.equal(loaded(tmp_path, system.state_dict()), system.net.body.weight)
    system["ema"] = network()
    with pytest.raises(InputError, match=r"both 'net\.' and 'ema\.'"):
        loaded(tmp_path, system.state_dict())


def test_settings_under_a_usual_key_are_not_taken_for_the_weights(tmp_path):
    trained = network()
    content = {"model": {"depth": 18}, "params": {"lr": 0.1}, "weights": trained.state_dict()}
    assert torch.equal(loaded(tmp_path, content), trained.body.weight)


def test_a_module_that_needs_its_version_loads_and_so_does_an_old_batch_norm(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    trained, model = torchvision.models.mnasnet0_5(), torchvision.models.mnasnet0_5()
    torch.save(trained.state_dict(), tmp_path / "m.pt")
    load_checkpoint(model, tmp_path / "m.pt")
    assert torch.equal(model.layers[0].weight, trained.layers[0].weight)

    old = {k: v for k, v in network().state_dict().items() if "num_batches" not in k}
    assert torch.equal(loaded(tmp_path, old), old["body.weight"])


class Options(dict):
    pass


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_other_objects_are_skipped_and_never_run(tmp_path, zipped):
    content = {
        "model": (trained := network()).state_dict(),
        "args": argparse.Namespace(rate=0.1, folder=tmp_path),
        "best": [np.float64(0.9), np.arange(3), {1, 2}, collections.deque([1]), b"bytes"],
        "more": (Options(a=1), collections.defaultdict(list, a=[1]), torch.device("cpu")),
        "hook": RunsCode(tmp_path / "ran"),
    }
    weight = loaded(tmp_path, content, _use_new_zipfile_serialization=zipped)
    assert torch.equal(weight, trained.body.weight)
    assert not (tmp_path / "ran").exists()
