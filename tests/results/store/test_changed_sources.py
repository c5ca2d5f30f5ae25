"""A run is resumed only if all that it has read is as it was."""

import importlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from benchlib import InputError
from benchlib.revisions.fingerprint import fingerprints

DATA, NAME = Path("data"), "n"
READERS = {
    "a joined path": (lambda: (DATA / "n.txt").read_text(), "the file n.txt"),
    "an f-string": (lambda: np.loadtxt(f"data/{NAME}.txt"), "the file n.txt"),
    "a glob": (lambda: list(DATA.glob("*.txt")), "the folder data"),
    "files of a glob": (lambda: [f.read_text() for f in Path().glob("*.txt")], "the files"),
    "a variable": (lambda: os.environ.get("MY_SIZE"), "the variable MY_SIZE"),
    "a late import": (lambda: importlib.import_module(f"late_{NAME}"), "the file late_n.py"),
}


@pytest.mark.slow
@pytest.mark.parametrize("in_process", [False, True])
@pytest.mark.parametrize("kind", READERS)
def test_a_change_behind_the_set_up_is_named(measure, tmp_path, monkeypatch, kind, in_process):
    def write(value):
        (DATA / "n.txt").write_text(str(value))
        (DATA / f"{value}.txt").touch()
        Path(f"{value}.txt").touch()
        Path("late_n.py").write_text(f"N = {value}")
        monkeypatch.setenv("MY_SIZE", str(value))

    def run():
        read = READERS[kind][0]
        try:
            return measure(lambda: [read(), int][1], out="run", resume=True, in_process=in_process)
        finally:
            sys.modules.pop("late_n", None)

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    DATA.mkdir()
    write(1)
    run()
    Path("unrelated.log").touch()
    assert run().table().status[0] == "ok"
    write(10)
    with pytest.raises(InputError, match=f"What changed: {READERS[kind][1]}"):
        run()
    assert str(tmp_path) not in Path("run/trials.jsonl").read_text()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.T.contiguous().T,
        torch.Tensor.to_sparse,
        torch.Tensor.to_mkldnn,
        lambda x: x.clone().requires_grad_(),
    ],
)
def test_a_tensors_layout_counts_in_its_fingerprint(change):
    x = torch.ones(3, 3)
    assert (
        fingerprints({"x": x}) == fingerprints({"x": x.clone()}) != fingerprints({"x": change(x)})
    )


def test_so_do_an_arrays_strides():
    x = np.ones((3, 3))
    assert fingerprints({"x": x}) != fingerprints({"x": np.asfortranarray(x)})
