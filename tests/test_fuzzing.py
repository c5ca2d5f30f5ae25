"""Whatever a file or an argument holds, a parser gives a value or an InputError.

Each test also runs on unharmed input, which must pass: a parser that refuses everything fails.
"""

import json
import shutil

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import benchlib
from benchlib import InputError, notebook, sparse
from benchlib.binary import mnist
from benchlib.cli.sweep.config import read_values
from benchlib.cli.sweep.slurm import parse_minutes
from benchlib.notebook import magic
from benchlib.notebook.values import convert
from benchlib.results.diff import diff
from benchlib.spec.environments import parse_environments
from benchlib.spec.patterns import select_cases
from benchlib.studies.compare.importing import import_results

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


def read_dense(path):
    """A damaged line of sizes may declare a huge matrix."""
    matrix = sparse.read(path)
    return matrix.to_dense().tolist() if matrix.numel() < 100 else []


@pytest.mark.filterwarnings("ignore:.*cut short")
@pytest.mark.parametrize(
    ("name", "read", "text", "expected"),
    [
        (
            "c.yaml",
            read_values,
            "a: [1, 2.5]\nb: 'x y'  # z\nc: 2020-01-02\nd:\n- e\n",
            {"a": [1, 2.5], "b": "x y", "c": "2020-01-02", "d": ["e"]},
        ),
        (
            "m.mtx",
            read_dense,
            "%%MatrixMarket matrix coordinate real symmetric\n3 3 2\n2 1 1.5\n3 3 -2e1\n",
            [[0, 1.5, 0], [1.5, 0, 0], [0, 0, -20]],
        ),
        (
            "e.csv",
            read_dense,
            "source,target,weight\n1,2,0.5\n2,3,1\n",
            [[0, 0.5, 0], [0, 0, 1], [0, 0, 0]],
        ),
    ],
    ids=["config", "matrix", "edges"],
)
@fuzzed
@given(edits=EDITS)
@example(edits=[])
def test_text_files(tmp_path, name, read, text, expected, edits):
    (tmp_path / name).write_text(edited(text, edits), encoding="utf-8")
    try:
        value = read(tmp_path / name)
    except InputError as error:
        assert edited(text, edits) != text
        assert name in str(error)
    else:
        assert value == expected if edited(text, edits) == text else type(value) is type(expected)


def as_parameter(kind):
    def parse(text):
        try:
            return convert("thing", text, kind)
        except InputError as error:
            assert "thing" in str(error)
            raise

    return parse


# Each parser, with a good text and its value.
def blocks_of(cell):
    return magic._parse_blocks(magic._split_at_rules(cell))


ARGUMENTS = {
    "counts": (as_parameter(list[notebook.Count]), "1, 32", [1, 32]),
    "shape": (as_parameter(notebook.shape_of(1, True)), "3,8", "3x8"),
    "share": (as_parameter(notebook.Share), "99%", 0.99),
    "percent": (as_parameter(notebook.Percent), "5%", 5),
    "duration": (as_parameter(notebook.Duration), "50ms", 0.05),
    "size": (as_parameter(notebook.Size), "2GiB", 2**31),
    "precision": (as_parameter(notebook.Precision), "1%", 0.01),
    "environments": (as_parameter(notebook.Environments), "current,A=1", ["current", "A=1"]),
    "image sizes": (as_parameter(list[notebook.ImageSize]), "8,2x3", [8, "2x3"]),
    "time limit": (parse_minutes, "8h", 480),
    "magic's line": (magic._parse_settings, "threads=1", {"threads": "1"}),
    "magic's cell": (
        lambda text: len(blocks_of(text)),
        "a\n---\nb",
        2,
    ),
    "environment": (lambda text: list(parse_environments(["", text])), "A=1", ["current", "A=1"]),
    "pattern": (lambda text: select_cases([{"a": 1}, {"a": 2}], [text], None), "a=2", [1]),
}


@pytest.mark.parametrize(("parse", "text", "expected"), ARGUMENTS.values(), ids=ARGUMENTS)
def test_a_good_argument_is_read(parse, text, expected):
    assert parse(text) == expected


@fuzzed
@given(TEXTS, EDITS)
def test_any_other_argument_is_read_or_refused_with_a_message(noise, edits):
    for parse, good, _ in ARGUMENTS.values():
        for text in (noise, edited(good, edits)):
            try:
                parse(text)
            except InputError as error:
                assert text != good
                assert str(error)


def replace_one_value(documents, share, value):
    """Replaces the value that far through the documents. Returns whether anything changed."""
    if share is None:
        return False
    every = [place for document in documents for place in places(document)]
    owner, key = every[int(share * (len(every) - 1))]
    before, owner[key] = owner[key], value
    return repr(before) != repr(value)


@fuzzed
@given(share=st.floats(0, 1), value=VALUES)
@example(share=None, value=None)
def test_a_stored_run(root, tmp_path, share, value):
    folder = shutil.copytree(root / "tests/runs/07260dd", tmp_path / "run", dirs_exist_ok=True)
    manifest = json.loads((folder / "manifest.json").read_text())
    records = list(map(json.loads, (folder / "trials.jsonl").read_text().splitlines()))
    is_harmed = replace_one_value([manifest, records], share, value)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "trials.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))
    try:
        run = benchlib.load(folder)
        assert len(run.table()) == len(diff({"": run}, {"": run}).cases) == 4
    except InputError:
        assert is_harmed


@fuzzed
@given(share=st.floats(0, 1), value=VALUES)
@example(share=None, value=None)
def test_a_published_result(tmp_path, share, value):
    result = {name: [0.1] for name in ("forward_times", "backward_times", "total_times")}
    result |= {"gpu_name": "g", "cudnn_version": 5105}
    result["opt"] = {"model_t7": "a", "batch_size": 1, "image_height": 1, "image_width": 1}
    is_harmed = replace_one_value([result], share, value)
    (tmp_path / "r.json").write_text(json.dumps(result))
    shutil.rmtree(tmp_path / "run", ignore_errors=True)
    try:
        import_results(tmp_path / "r.json", tmp_path / "run")
    except InputError as error:
        assert is_harmed
        assert "r.json" in str(error)
    else:
        assert benchlib.load(tmp_path / "run").table().status.tolist() == ["ok"]


@fuzzed
@given(place=st.integers(0, 15), byte=st.integers(0, 255), lost=st.integers(0, 40))
@example(place=0, byte=0, lost=0)
def test_an_mnist_file_is_refused_exactly_if_it_is_harmed(tmp_path, place, byte, lost):
    good = b"\0\0\x08\x03\0\0\0\x0a\0\0\0\x1c\0\0\0\x1c" + bytes(7840)
    images = (good[:place] + bytes([byte]) + good[place + 1 :])[: len(good) - lost]
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(images)
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\x0a" + bytes(10))
    if images == good:
        assert mnist.load(tmp_path).images.shape == (10, 28, 28)
    else:
        with pytest.raises(InputError, match="t10k"):
            mnist.load(tmp_path)
