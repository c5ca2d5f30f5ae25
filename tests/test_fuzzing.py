"""Whatever a file or an argument holds, a parser gives a value or an InputError."""

import contextlib
import json
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import benchlib
from benchlib import InputError, notebook, sparse
from benchlib.analysis.diff import diff
from benchlib.binary import mnist
from benchlib.cli.importing import import_results
from benchlib.cli.slurm import minutes
from benchlib.notebook import magic
from benchlib.notebook.config import read_values
from benchlib.notebook.parameters import convert
from benchlib.spec.environments import named_environments
from benchlib.spec.patterns import matching

fuzzed = settings(
    max_examples=3 * settings().max_examples,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
PIECES = [*"[]{}(),;:=#%&*!?|<>-+.'\"\\/~ \t\n\r\0x0159eé²٣", "1e999", "nan", "9" * 30, "---", "!!"]
TEXTS = st.lists(st.sampled_from([*PIECES, "ms", "GiB", "a", "current"]), max_size=8).map("".join)
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 6), st.sampled_from(["", *PIECES])), max_size=4
)
VALUES = st.sampled_from([None, True, -1, 0, 0.5, 1e308, "", "a", [], [0], [None], {}, {"a": 1}])


def edited(text, edits):
    for share, dropped, piece in edits:
        place = int(share * len(text))
        text = text[:place] + piece + text[place + dropped :]
    return text


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize(
    ("name", "read", "text"),
    [
        ("c.yaml", read_values, "a: [1, 2.5]\nb: 'x y'  # z\nc: 2020-01-02\nd:\n- e\n"),
        (
            "m.mtx",
            sparse.read,
            "%%MatrixMarket matrix coordinate real symmetric\n3 3 2\n2 1 1.5\n3 3 -2e1\n",
        ),
        ("e.csv", sparse.read, "source,target,weight\n1,2,0.5\n2,3,1\n"),
    ],
    ids=["config", "matrix", "edges"],
)
@fuzzed
@given(edits=EDITS)
def test_text_files(tmp_path, name, read, text, edits):
    (tmp_path / name).write_text(edited(text, edits), encoding="utf-8")
    try:
        assert read(tmp_path / name) is not None
    except InputError as error:
        assert edits
        assert name in str(error)


@fuzzed
@given(TEXTS)
def test_typed_arguments(text):
    kinds = [list[notebook.Count], notebook.shape_of(1, True), notebook.Share, notebook.Percent]
    kinds += [notebook.Duration, notebook.Size, notebook.Precision, notebook.Environments]
    for kind in [*kinds, list[notebook.ImageSize]]:
        try:
            convert("thing", text, kind)
        except InputError as error:
            assert "thing" in str(error)
    for parse in (
        minutes,
        magic._settings,
        magic._blocks,
        lambda text: named_environments([text, text]),
        lambda text: matching([{"a": 1}], [text], None),
    ):
        with contextlib.suppress(InputError):
            assert parse(text) is not None


@fuzzed
@given(st.data(), VALUES)
def test_a_stored_run(root, tmp_path, data, value):
    folder = shutil.copytree(root / "tests/runs/format-1", tmp_path / "run", dirs_exist_ok=True)
    manifest = json.loads((folder / "manifest.json").read_text())
    records = list(map(json.loads, (folder / "trials.jsonl").read_text().splitlines()))
    owner, key = data.draw(st.sampled_from([*places(manifest), *places(records)]))
    owner[key] = value
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "trials.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))
    with contextlib.suppress(InputError):
        run = benchlib.load(folder)
        assert len(run.table()) == len(diff({"": run}, {"": run}).rows) == 4


@fuzzed
@given(st.data(), VALUES)
def test_a_published_result(tmp_path, data, value):
    result = dict.fromkeys(["forward_times", "backward_times", "total_times"], (0.1,))
    result |= {"gpu_name": "g", "cudnn_version": 5105}
    result["opt"] = {"model_t7": "a", "batch_size": 1, "image_height": 1, "image_width": 1}
    result = json.loads(json.dumps(result))
    owner, key = data.draw(st.sampled_from(list(places(result))))
    owner[key] = value
    (tmp_path / "r.json").write_text(json.dumps(result))
    shutil.rmtree(tmp_path / "run", ignore_errors=True)
    try:
        import_results(tmp_path / "r.json", tmp_path / "run")
    except InputError as error:
        assert "r.json" in str(error)
    else:
        assert benchlib.load(tmp_path / "run").table().status.tolist() == ["ok"]


@fuzzed
@given(st.integers(0, 15), st.integers(0, 255), st.integers(0, 40))
def test_an_mnist_file(tmp_path, place, byte, lost):
    images = bytearray(b"\0\0\x08\x03\0\0\0\x0a\0\0\0\x1c\0\0\0\x1c" + bytes(7840))
    images[place] = byte
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(images[: len(images) - lost])
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\x0a" + bytes(10))
    with contextlib.suppress(InputError):
        assert mnist.load(tmp_path).images.shape == (10, 28, 28)
