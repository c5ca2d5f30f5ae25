"""The shipped notebooks, at their smallest."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import nbformat
import pytest
import torch
import yaml
from papermill import inspect_notebook

import benchlib
from benchlib.notebook.cells import declarations


def papermill(notebook, folder, **parameters):
    command = [sys.executable, "-m", "papermill", notebook, "out.ipynb"]
    for name, value in parameters.items():
        command += ["-p", name, str(value)]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )


SMALLEST = {
    "convnets": {"models": "resnet18", "batch": "1,2", "size": "32x24"},
    "lstm": {"batch": 2, "length": 3, "hidden": 5, "input_size": 7, "extra_shapes": "1x2x3x4"},
    "unary": {"functions": "all", "elements": 1000, "layouts": "strided_transposed"}
    | {"rounds": 1, "seconds": 0.002},
    "reductions": {"elements": 1000, "layouts": "strided"},
    "conv_backends": {"models": "squeezenet1_1", "batch": 16, "size": 32, "modes": "training"}
    | {"input_gradient": True, "emulate_bfloat16": True, "rounds": 1},
    "sparse/file": {"matrix": "a b.mtx", "kernels": "nop,add,elt_mul,matmul,matvec,sddmm"}
    | {"backends": "torch,scipy", "rounds": 1},
    "sparse/vast": {
        "size": 10**6,
        "sparsity": 1 - 1e-9,
        "kernels": "add,matvec",
        "backends": "torch",
    },
    "sparse_models": {"size": 16, "sparsity": 0.5, "lif_shapes": "2x3x4x4"}
    | {"backends": "torch,scipy", "rounds": 1},
    "binary": {
        "size": 70,
        "hidden": "16,24",
        "emulate_16bit": True,
        "download": False,
        "rounds": 1,
    },
}


@pytest.fixture(scope="module")
def smallest(cli, root, tmp_path_factory):
    """Gives the table and the page of a quick config with those parameters. One sweep runs all."""
    folder = tmp_path_factory.mktemp("smallest")
    shutil.copytree(root / "notebooks", folder / "notebooks")
    configs = {name: Path(name if "/" in name else f"{name}/quick") for name in SMALLEST}
    for name, config in configs.items():
        quick = yaml.safe_load((root / "params" / config.parent / "quick.yaml").read_text("utf-8"))
        path = folder / f"params/{config}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(yaml.dump(quick | {"rounds": 2, "seconds": 0.01} | SMALLEST[name]))
    matrix = "%%MatrixMarket matrix coordinate integer general\n2 3 2\n1 3 4\n2 1 5\n"
    (folder / "params/sparse/a b.mtx").write_text(matrix)
    # Tests run side by side, where threads that spin as they wait would slow each other greatly.
    variables = {"TORCH_HOME": str(folder), "OMP_WAIT_POLICY": "PASSIVE"}
    done = cli("run", "params", "--out", "o", cwd=folder, env=variables)
    assert done.returncode == 0, done.stderr

    def result(name):
        out = folder / "o" / configs[name]
        return benchlib.load(out).table(), (out / "report.html").read_text(encoding="utf-8")

    return result


@pytest.mark.slow
def test_convnets(smallest):
    table, page = smallest("convnets")
    # At this size the last feature map is one pixel, so batch norm can't train on one image.
    assert table.status.tolist() == ["ok", "unsupported", "ok", "ok"]
    assert table.loc[3, ["forward_s", "backward_s", "update_s", "flops"]].gt(0).all()
    assert page.count("<img") >= 4


@pytest.mark.slow
def test_a_misspelt_parameter_stops_plain_papermill_before_timing(root, tmp_path):
    done = papermill(root / "notebooks/convnets.ipynb", tmp_path, bacth=32)
    assert done.returncode != 0
    assert "Did you mean 'batch'?" in done.stderr
    assert not (tmp_path / "reports").exists()


@pytest.mark.slow
def test_an_edited_cell_is_what_gets_measured(project):
    path = project / "notebooks/tiny.ipynb"
    notebook = nbformat.read(path, as_version=4)
    edited = "def tiny(n, note):\n    return benchlib.Workload(int, items=7)"
    notebook.cells += map(nbformat.v4.new_code_cell, [edited, notebook.cells[4].source])
    nbformat.write(notebook, path)
    assert papermill(path, project, n="[1,2]").returncode == 0
    first, second = (benchlib.load(folder).table() for folder in sorted(project.glob("reports/*")))
    assert "items" not in first
    assert second["items"].tolist() == [7, 7]


def test_sources_are_clean_and_take_the_common_parameters(root):
    for path in root.glob("notebooks/*.ipynb"):
        cells = [c for c in nbformat.read(path, as_version=4).cells if c.cell_type == "code"]
        assert not any(cell.outputs for cell in cells)
        (tagged,) = [cell for cell in cells if "parameters" in cell.metadata.get("tags", ())]
        defaults = {}
        exec(tagged.source, defaults)
        assert {"out", "resume"} <= defaults.keys()
        if path.stem not in ("compare", "revisions"):  # which have no benchmark of their own
            assert {"device", "threads", "rounds", "seconds", "timeout", "seed"} <= defaults.keys()
        # papermill can't read a line with two equals signs, as the default environments have.
        unread = declarations(tagged.source).keys() - inspect_notebook(path).keys()
        assert unread <= {"environments"}, path


def test_the_template_runs_where_init_puts_it(cli, tmp_path):
    assert cli("init", tmp_path).returncode == 0
    done = papermill("notebooks/template.ipynb", tmp_path, n="10,20", seconds=0.01)
    assert done.returncode == 0, done.stderr
    (folder,) = tmp_path.glob("reports/*-template")
    table = benchlib.load(folder).table()
    assert table.n.tolist() == [10, 10, 20, 20]
    assert table.speedup.notna().all()


@pytest.mark.slow
def test_lstm_with_unequal_widths(smallest):
    table, _ = smallest("lstm")
    forward = 8 * 3 * 2 * 5 * (7 + 5)
    assert table.status.tolist() == ["ok"] * 4
    assert table.flops[:2].tolist() == [forward, 2 * forward + 8 * 2 * 2 * 5 * 5]
    assert table["items"].tolist() == [2, 2, 1, 1]


@pytest.mark.slow
def test_every_unary_function_agrees_with_numpy(smallest):
    table, page = smallest("unary")
    assert table.status.tolist() == ["ok"] * 46
    assert table.speedup[table.library == "torch"].notna().sum() == 22
    assert not table.warnings.str.contains("shows little").any()
    assert "Speed-up of torch over numpy" in page


@pytest.mark.slow
def test_reductions(smallest):
    table, _ = smallest("reductions")
    assert table.status.tolist() == ["ok"] * 12
    assert set(table.strides) == {"1800, 180, 18"}


@pytest.mark.parametrize(("axis", "shape"), [("all", ()), ("0", (10, 10))])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_axis_0_is_an_axis(root, axis, shape, library):
    cells = nbformat.read(root / "notebooks/reductions.ipynb", as_version=4).cells
    names = {"benchlib": benchlib, "arrays": benchlib.arrays, "torch": torch, "partial": partial}
    names |= {"stride": 18, "device": "cpu"}
    exec(next(c.source for c in cells if "benchmark" in c.metadata.get("tags", ())), names)
    assert (
        names["reduction"]("sum", axis, 1000, "contiguous", "float32", library).call().shape
        == shape
    )


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels differ by architecture")
def test_conv_backends_name_the_kernel_that_ran(smallest):
    table, page = smallest("conv_backends")
    assert table.status.tolist() == ["ok"] * 4
    # At this batch, NNPACK would take over if only oneDNN were off.
    assert table.kernels[:2].tolist() == ["mkldnn_convolution ×26", "slow_conv2d_forward ×26"]
    assert table.relative_error[3] > table.relative_error[1]
    assert 'download="convolution-backends-results.csv"' in page


@pytest.mark.slow
def test_every_sparse_kernel_on_a_rectangular_file(smallest):
    table, page = smallest("sparse/file")
    assert set(table.status) <= {"ok", "unsupported"}
    ran = table[table.status == "ok"]
    assert ran[ran.variant.str.startswith("scipy")].kernel.nunique() == 6
    assert "torch_sampled csr·dense·dense" in set(ran.variant)
    assert set(ran.nonzeros) == {2}
    assert "For matvec on a b.mtx" in page


@pytest.mark.slow
def test_scipy_is_the_reference_where_dense_does_not_fit(smallest):
    table, page = smallest("sparse/vast")
    dense = table[table.variant == "torch dense"]
    assert dense.reason.str.contains("dense form").all()
    checked = table[table.variant.isin(["torch csr", "torch csr·csr"])]
    assert checked.max_error.notna().tolist() == checked.speedup.notna().tolist() == [True, True]
    assert "does not fit" in page


@pytest.mark.slow
def test_sparse_models(smallest):
    table, _ = smallest("sparse_models")
    assert table[["benchmark", "status"]].values.tolist() == [
        *[["gcn", "ok"]] * 3, *[["lif", "ok"]] * 2, ["resnet20", "ok"], ["resnet20", "unsupported"],
    ]  # fmt: skip
    assert table.firing_rate.dropna().between(0.05, 0.95).tolist() == [True] * 3


@pytest.mark.slow
def test_binary_on_synthetic_images(smallest):
    table, page = smallest("binary")
    assert table.status.tolist() == ["ok"] * 7
    assert table.max_error.dropna().tolist() == [0] * 5
    assert table.accuracy.isna().all()
    assert "10,000 synthetic images" in page


@pytest.mark.slow
def test_a_filter_may_leave_out_the_variants_that_findings_compare_with(cli, root, tmp_path):
    configs = [root / f"params/{name}/quick.yaml" for name in ("binary", "conv_backends")]
    only = ["--only", "variant=xnor,size=256", "--only", "backend=channels_last,mode=inference"]
    done = cli("run", *configs, *only, "-p", "rounds", 1, "-p", "seconds", 0.01, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("2 cases: 2 ok") == 2


@pytest.mark.slow
def test_the_repeat_command_repeats_a_run_with_its_threads(root, tmp_path):
    shutil.copytree(root / "notebooks", tmp_path / "notebooks")
    assert (
        papermill("notebooks/template.ipynb", tmp_path, n=7, seconds=0.01, rounds=1).returncode == 0
    )
    (first,) = tmp_path.glob("reports/*")
    manifest = benchlib.load(first).manifest
    assert f"-p threads {manifest['settings']['threads']}" in manifest["command"]
    command = [sys.executable, "-m", *shlex.split(manifest["command"]), "-p", "out", "again"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    again = benchlib.load(tmp_path / "again").manifest
    assert (again["cases"], again["settings"]) == (manifest["cases"], manifest["settings"])
