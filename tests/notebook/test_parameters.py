import shlex
from typing import Optional

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchlib import InputError
from benchlib.cli.sweep.config import load_config, read_values
from benchlib.cli.sweep.dry_run import check_values
from benchlib.notebook import Count, ImageSize, ModelName, choice, read_parameters
from benchlib.notebook.values import convert


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (32, list[Count], [32]),
        ("[1,32]", list[Count], [1, 32]),
        ("1e6, 10, 10", list[Count], [10**6, 10]),
        ("false", bool, False),
        (" No ", bool, False),
        ("1e-3", float, 0.001),
        ("None", list[Count] | None, None),
        ("['a b', c]", list[str], ["a b", "c"]),
        ("Training", list[choice("inference", "training")], ["training"]),
        ("-1,X_Y", list[choice("-1", "x-y")], ["-1", "x-y"]),
        ("ResNet-50,MobileNetV2", list[ModelName], ["resnet50", "mobilenet_v2"]),
        ("224, 240 x 320, 64X64", list[ImageSize], [224, "240x320", 64]),
    ],
)
def test_values_get_their_declared_type(value, kind, expected):
    assert convert("p", value, kind) == expected


@given(
    st.lists(st.integers(1, 10**6), min_size=1, unique=True),
    st.sampled_from([",", ", ", ";", " "]),
    st.sampled_from(["{}", "[{}]", " ({}) ", "{},"]),
)
def test_a_list_reads_the_same_however_it_is_typed(numbers, separator, frame):
    assert convert("p", frame.format(separator.join(map(str, numbers))), list[Count]) == numbers


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        *((value, list[Count]) for value in (0, -1, 1.5, True, "", "1,x", "1,024", None, [[1]])),
        (False, str),
        ("maybe", bool),
        ("resnet19", ModelName),
        ("0x3", ImageSize),
    ],
)
def test_a_wrong_value_names_its_parameter(value, kind):
    with pytest.raises(InputError, match="'thing'"):
        convert("thing", value, kind)


def injected(line, **values):
    cells = ["", "batch: list[int] = 1\nout = None", "mine = 2", f"# Parameters\n{line}\n"]
    return {"In": cells, "batch": 1, "mine": 2} | values


def test_a_misspelt_name_is_caught_and_the_users_own_is_not():
    with pytest.raises(InputError, match=r"no parameter 'bacth'\. Did you mean 'batch'"):
        read_parameters("n", injected("bacth = 32", bacth=32))
    namespace = injected("mine = 3\nBatch = 32", mine=3, Batch=32)
    read_parameters("n", namespace)
    assert namespace["batch"] == [32]


def test_the_notebooks_own_cell_may_be_headed_like_papermills():
    namespace = {"In": ["", "# Parameters\nbatch: list[int] = 4\nout = None"], "batch": 4}
    read_parameters("n", namespace)
    assert namespace["batch"] == [4]


CELL = "n: list[Count] = 1\nm: 'Optional[Count]' = None\nout = None\nprecision = None"


def after_running(*cells):
    namespace = {"In": list(cells), "Count": Count, "Optional": Optional}
    for cell in cells:
        exec(f"from __future__ import annotations\n{cell}", namespace)
    return namespace


@pytest.mark.parametrize("is_script", [False, True])
def test_annotations_declare_the_types(is_script):
    namespace = after_running(CELL, "# Parameters\nn = '2,3'\nm = '4'\nprecision = '1%'\n")
    if is_script:
        del namespace["In"]
    assert read_parameters("x", namespace).settings()["precision"] == 0.01
    assert (namespace["n"], namespace["m"]) == ([2, 3], 4)


def test_annotated_variables_of_other_cells_are_no_parameters():
    namespace = after_running("n: int = 1\nout = None", "mine: Count = 'a'\nprecision = 'fp16'")
    assert "precision" not in read_parameters("x", namespace).settings()
    assert namespace["mine"] == "a"


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ([CELL, "# Parameters\nn = 0\n"], "Bad value 0 for 'n'"),
        ([CELL, "# Parameters\nprecison = 0.01\n"], "Did you mean 'precision'"),
        (["n: int = 1\nout = None", "# Parameters\nprecision = 0.1\n"], "no parameter 'precision'"),
        (["n: int = 1\notu = 'mine'\nseed = 0\nrounds = 2"], "no parameter 'otu'.*'out'"),
        (["n: int = 1\nout = None\nrepeats = 9"], "no parameter 'repeats'.*give it a type"),
        (["n: int\nout = None"], "'n' has no value"),
        (["n: Cuont = 1\nout = None"], "type of 'n' is unknown.*Cuont"),
    ],
)
def test_a_mistake_in_annotated_parameters_is_named(cells, words):
    with pytest.raises(InputError, match=words):
        read_parameters("x", after_running(*cells))


def test_the_command_repeats_the_parameters_and_keeps_text_as_text():
    names = ["a b", "$(ls); x"]
    namespace = {"names": names, "seed": "3", "__annotations__": {"names": list[str]}}
    parameters = read_parameters("n", namespace)
    words = shlex.split(parameters.command())
    assert words[:5] == ["papermill", "notebooks/n.ipynb", "out.ipynb", "-p", "names"]
    assert convert("names", words[5], list[str]) == names
    assert words[6:] == ["-p", "seed", "3"]


def test_each_measurement_gets_a_new_folder_beside_the_notebooks(tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    parameters = read_parameters("n", {"out": None})
    first = tmp_path / parameters.settings()["out"]
    first.mkdir(parents=True)
    assert first.parent == tmp_path / "reports"
    assert parameters.settings()["out"] != str(first)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_config_reads_the_same_however_it_was_saved(project, encoding, end):
    path = project / "params/tiny/quick.yaml"
    path.write_bytes(end.join(["# é", "", "N:\t[1, 2]", "note:\xa0né", ""]).encode(encoding))
    assert load_config(path, None, []).parameters == {"n": [1, 2], "note": "né"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: 1\na: 2", "line 2: 'a' is given twice"),
        ("a:\n  b: 1", "flat"),
        ("a: " + "[" * 5000, "flat"),
        ("a: &x [1]\nb: [*x, *x]", "flat"),
        ("a: 032", "octal"),
        ("batch: 2:4", "'batch' in base 60"),
        ("a: 1\nbatch: [1, 1:30.5]", "'batch' in base 60"),
        ("a:32", "space after the colon"),
        ("a: [1", "line 1"),
        ("a: !!python/name:os.system", "line 1"),
        ("#" * (2**20 + 1), "1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_config_names_the_file_and_the_cause(tmp_path, text, words):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=f"c.yaml.*{words}"):
        read_values(tmp_path / "c.yaml")


def test_every_shipped_config_fits_its_notebook(root):
    configs = [load_config(path, None, []) for path in root.glob("params/*/*.yaml")]
    for config in configs:
        check_values(config)
    notebooks = {path.stem for path in root.glob("notebooks/*.ipynb")} - {"compare", "revisions"}
    assert {f"{name}/quick" for name in notebooks} <= {config.name for config in configs}


def test_every_setting_in_the_cell_is_used_unless_the_notebook_passes_it_itself():
    cell = "memory: bool = True\nout = None\ncold_allocator = True\ncheck = 'no'"
    parameters = read_parameters("x", after_running(cell))
    settings = parameters.settings()
    assert (settings["cold_allocator"], settings["check"]) == (True, False)
    assert "memory" not in settings
    assert "-p cold_allocator True" in parameters.command()


def test_the_command_does_not_show_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    namespace = after_running(f"model: str = '{tmp_path}/net.py:build'\nout = None")
    assert "-p model '~/net.py:build'" in read_parameters("x", namespace).command()


def test_a_list_may_hold_lists_or_dicts():
    assert convert("shapes", [[1, 2], [3], [1, 2]], list[list[int]]) == [[1, 2], [3]]
    assert convert("options", [{"a": 1}], list[dict[str, int]]) == [{"a": 1}]
