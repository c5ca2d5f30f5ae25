"""Every quick config, at its smallest, where no fork can serve: as on a Mac and on Windows."""

import shutil

import pytest
import yaml

import benchlib

pytestmark = pytest.mark.slow

SMALLEST = {
    "binary": {"size": 70, "hidden": "16,24", "steps": 2, "download": False},
    "calibration": {"percents": 5},
    "conv_backends": {"models": "squeezenet1_1", "size": 32},
    "convnets": {"models": "squeezenet1_1", "batch": 2, "size": 32},
    "environments": {"only": "library=torch,layout=contiguous,elements=1000,axis=0"},
    "generation": {"prompt_length": 4, "batch": 1, "new_tokens": 2, "changes": "no_cache"},
    "lstm": {"batch": 2, "hidden": 5, "length": 3},
    "model": {"input_shape": "3x32x32", "batch": 2, "changes": "channels_last", "trial_rounds": 2},
    "reductions": {"elements": 1000},
    "sparse": {"size": 16, "sparsity": 0.5},
    "sparse_models": {"size": 16, "sparsity": 0.5},
    "template": {"n": 10},
    "training_loop": {"workers": 0},
    "unary": {"functions": "abs", "elements": 1000},
}


def test_no_config_is_left_out(root):
    assert {path.parent.name for path in root.glob("params/*/quick.yaml")} == set(SMALLEST)


@pytest.mark.parametrize("name", SMALLEST)
def test_it_gives_its_report(cli, root, tmp_path, no_fork, name):
    if name == "generation":
        pytest.importorskip("transformers")
    for folder in ("notebooks", "params"):
        shutil.copytree(root / folder, tmp_path / folder)
    config = tmp_path / "params" / name / "quick.yaml"
    parameters = yaml.safe_load(config.read_text("utf-8")) | SMALLEST[name]
    config.write_text(yaml.dump(parameters | {"rounds": 2, "seconds": 0.01, "threads": 1}))
    done = cli("run", config, "--out", "o", cwd=tmp_path, env={"TORCH_HOME": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    out = tmp_path / "o" / name / "quick"
    assert "<img" in (out / "report.html").read_text("utf-8")
    runs = [benchlib.load(manifest.parent) for manifest in out.rglob("manifest.json")]
    assert "fork" not in {stored.place for run in runs for stored in run.history.all_rounds}
