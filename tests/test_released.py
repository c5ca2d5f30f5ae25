"""What a release offered keeps working. `tests/released/COMMIT/` holds each release's surface."""

import json
import os
from pathlib import Path

import nbformat
import pytest
import yaml
from released import surface

import benchlib

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("released/*/surface.json"))

# The released quick configs, cut down until they take seconds.
SMALLEST = {
    "binary": {"size": 70, "hidden": "16,24", "download": False},
    "calibration": {"workloads": "model", "loads": "idle"},
    "conv_backends": {"models": "squeezenet1_1", "size": 32, "backends": "im2col,channels_last"},
    "convnets": {"models": "squeezenet1_1", "batch": "1,2", "size": 32},
    "environments": {"only": "library=torch,layout=contiguous,function=sum,axis=all"},
    "lstm": {"batch": "1,2", "hidden": 8, "length": 2},
    "model": {"model": "torch.nn:PReLU", "input_shape": 8, "threads": 1, "changes": "allocator"},
    "reductions": {"functions": "sum", "elements": 1000},
    "sparse": {"kernels": "matvec", "size": 16},
    "sparse_models": {"models": "gcn,lif", "size": 16, "lif_shapes": "1x1x2x2"},
    "unary": {"functions": "abs", "elements": 1000},
}


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def pinned(release):
    return json.loads((release / "surface.json").read_text(encoding="utf-8"))


def breaks(old, new):
    """Whether a call that fitted the old parameters may not fit the new ones."""
    positional = [parameter for parameter in old if "POSITIONAL" in parameter]
    added = [parameter for parameter in new if parameter not in old]
    return (
        new[: len(positional)] != positional
        or not set(old) <= set(new)
        or any(p.endswith(" required") and " VAR_" not in p for p in added)
    )


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a, b=1, d=0, *, e=0, c=2, **more: 0, False),
        (lambda a, b=2, *, c=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, True),
        (lambda x, b=1, *, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
        (lambda a, b=1: 0, True),
    ],
)
def test_a_broken_signature_is_noticed(new, expected):
    assert breaks(surface.signature(lambda a, b=1, *, c=2: 0), surface.signature(new)) == expected


def test_functions_classes_and_constants(pinned):
    current = {}
    for path in pinned["python"]:
        if "." not in path.partition(":")[2]:
            current |= surface.describe(path)
    assert not pinned["python"].keys() - current.keys()
    assert not [
        path for path, old in pinned["python"].items() if old and breaks(old, current[path])
    ]


def test_commands_and_flags(pinned):
    current = surface.commands()
    for command, flags in pinned["commands"].items():
        for flag in flags:
            assert any(f"{now} ".startswith(f"{flag} ") for now in current[command]), flag


def test_notebook_parameters_and_their_defaults(pinned, root):
    current = surface.notebook_parameters(root)
    # "all" holds every change that a release tried by default.
    assert current["model"]["changes"] == "['all']"
    current["model"]["changes"] = pinned["notebooks"]["model"]["changes"]
    for name, defaults in pinned["notebooks"].items():
        assert defaults.items() <= current[name].items(), name


def test_settings_attributes_and_columns(pinned):
    current = surface.measured()
    for kind, names in pinned["measured"].items():
        assert [name for name in current[kind] if name in names] == names


def execute(path, parameters):
    """Runs a notebook's cells as papermill would, without a kernel's imports. Gives the outputs."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    # Not as a singleton, and with a module of its own, so that `__main__` stays pytest's.
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell(config=config, user_ns={"__name__": "released_notebook"})
    injected = "# Parameters\n" + "".join(f"{k} = {v!r}\n" for k, v in parameters.items())
    outputs = []
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "code":
            for source in [
                cell.source,
                *[injected] * ("parameters" in cell.metadata.get("tags", ())),
            ]:
                result = shell.run_cell(source, store_history=True)
                result.raise_error()
                outputs.append(result.result)
    return [repr(output) for output in outputs if output is not None]


@pytest.mark.parametrize("name", SMALLEST)
def test_the_released_notebook_runs_its_quick_config(release, name, tmp_path, monkeypatch):
    config = release / f"params/{name}/quick.yaml"
    monkeypatch.chdir(config.parent)
    monkeypatch.setenv("TORCH_HOME", os.fspath(tmp_path))
    parameters = yaml.safe_load(config.read_text()) | SMALLEST[name]
    parameters |= {"rounds": 2, "seconds": 0.004, "out": os.fspath(tmp_path / "run")}
    outputs = execute(release / f"notebooks/{name}.ipynb", parameters)
    assert f"papermill notebooks/{name}.ipynb" in outputs[-1]
    if name != "calibration":  # which stores answers and no run
        statuses = set(benchlib.load(tmp_path / "run").table().status)
        assert statuses - {"unsupported"} == {"ok"}


def test_the_released_compare_notebook_runs(release, root):
    stored = root / "tests/runs/format-1"
    runs = [os.fspath(stored), os.fspath(stored / "../format-1")]
    outputs = execute(release / "notebooks/compare.ipynb", {"runs": runs, "names": ["a", "b"]})
    assert "From a to b: 0 of 4 cases" in outputs[0]
