import copy
import importlib.machinery
import io
import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import benchlib
from benchlib import InputError, grid
from benchlib.results import store
from benchlib.results.store.resume import obstacles_to_resuming
from benchlib.results.store.serialization import record_from_json
from benchlib.revisions.fingerprint import fingerprints


def setup(n):
    return lambda: n


@pytest.fixture(scope="module")
def finished(measure, tmp_path_factory):
    return measure(setup, grid(n=[1, 2]), out=tmp_path_factory.mktemp("run"))


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "run")


def test_a_loaded_run_equals_the_measured_one(finished):
    loaded = benchlib.load(finished.folder)
    pd.testing.assert_frame_equal(loaded.table(), finished.table(), check_exact=True)
    pd.testing.assert_frame_equal(loaded.samples(), finished.samples(), check_exact=True)


def test_a_run_of_the_first_release_opens_whole(root):
    run = benchlib.load(root / "tests/runs/07260dd")
    table = run.table()
    assert table.status.tolist() == ["ok", "ok", "mismatch", "error"]
    assert table.verdict[1] == "slower"
    assert table.loc[1, ["first_s", "second_s", "peak_bytes", "flops"]].notna().all()
    assert run.samples().groupby("round").size().tolist() == [4, 2, 4]
    assert table.median_s[0] == pytest.approx(0.005162, rel=1e-3)
    assert table.speedup[1] == pytest.approx(table.mean_s[0] / table.mean_s[1])
    assert table.speedup[1] == pytest.approx(0.0633, rel=0.05)
    assert table.limit_share[:2].notna().all()


def test_a_run_of_the_second_release_keeps_all_that_its_own_table_has_shown(root):
    run = benchlib.load(root / "tests/runs/e54deee")
    then = pd.read_csv(run.folder / "table.csv")
    now = pd.read_csv(io.StringIO(run.table().to_csv(index=False)))
    assert set(now) == {*then, "calls"}
    assert now.warnings[2].startswith("The results differ")
    now.loc[2, "warnings"] = then.warnings[2]
    estimates = [name for name in then if re.search("_s$|speedup", name) and name != "first_call_s"]
    pd.testing.assert_frame_equal(
        now[[name for name in then if name not in estimates]], then.drop(columns=estimates)
    )
    assert now[estimates].notna().equals(then[estimates].notna())
    assert now.speedup[1] == pytest.approx(then.speedup[1], rel=0.1)
    stored = (run.folder / store.TRIALS).read_text().splitlines()
    trials = [trial for line in stored for trial in json.loads(line).get("trials", ())]
    assert len(run.samples()) == sum(len(trial["seconds"]) for trial in trials)
    assert run.explanation().operator[0] == "aten::mm"


def test_a_run_in_format_2_gives_the_table_that_it_gave_then(root):
    run = benchlib.load(root / "tests/runs/7b0b9c7")
    then = pd.read_csv(run.folder / "table.csv")
    now = pd.read_csv(io.StringIO(run.table().to_csv(index=False)))
    # That release also left out the turns next to a disturbed one.
    assert now[then.columns].notna().equals(then.notna())
    figures = [name for name in then if not re.search("std|low|high|^scale|warnings", name)]
    pd.testing.assert_frame_equal(now[figures], then[figures], rtol=0.05)
    trials = [trial for stored in run.history.all_rounds for trial in stored.trials]
    assert any(trial.retaken for trial in trials)
    assert len(run.samples()) == sum(len(trial.seconds) for trial in trials)


def test_an_older_runs_waits_become_disturbed_turns():
    trial = {"case": 0, "seconds": [1, 1, 1], "turns": [0, 1, 2]}
    trials = [trial | more for more in ({"waiting": 0.02}, {"waiting": 0.4}, {"calm_turns": [1]})]
    line = json.dumps({"kind": "round", "number": 0, "trials": trials}).encode()
    found = record_from_json(line, case_count=1, file_format=1).trials
    assert [list(trial.disturbed) for trial in found] == [[], [0, 1, 2], [0, 2]]


def test_an_older_run_is_not_resumed_and_stays_untouched(measure, root, tmp_path):
    folder = shutil.copytree(root / "tests/runs/e54deee", tmp_path / "run")
    before = {name: (folder / name).read_bytes() for name in (store.MANIFEST, store.TRIALS)}
    with pytest.raises(InputError, match=r"the format of stored runs \(1 → 3\)"):
        measure(setup, grid(n=[1]), out=folder, resume=True)
    assert before == {name: (folder / name).read_bytes() for name in before}


@given(st.floats(0, 1))
def test_a_file_cut_anywhere_gives_every_whole_round(finished, tmp_path_factory, share):
    folder = shutil.copytree(finished.folder, tmp_path_factory.mktemp("cut") / "run")
    data = (folder / store.TRIALS).read_bytes()
    kept = int(len(data) * share)
    (folder / store.TRIALS).write_bytes(data[:kept])
    whole = data[: kept + 1].rpartition(b"\n")[0]
    table = benchlib.load(folder).table()
    assert table.rounds.sum() == whole.count(b'"kind":"round"')
    assert table.status.tolist() == ["ok" if count else "pending" for count in table.rounds]


@pytest.mark.parametrize("lost_bytes", [1, 20])
def test_resume_mends_a_torn_last_line(measure, folder, lost_bytes):
    path = folder / store.TRIALS
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1])[:-lost_bytes])
    measure(setup, grid(n=[1, 2]), out=folder, resume=True)
    assert benchlib.load(folder).table().rounds.tolist() == [2, 2]


def test_a_run_is_never_overwritten_or_written_twice_at_once(measure, finished, folder):
    with pytest.raises(InputError, match="already holds a run"):
        measure(setup, grid(n=[1, 2]), out=folder)
    with (
        store.open_run(folder, finished.manifest, True),
        pytest.raises(InputError, match="Another"),
    ):
        measure(setup, grid(n=[1, 2]), out=folder, resume=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"setup": {"setup": lambda n: lambda: n + 1}}, "changed: setup"),
        ({"cases": grid(n=[1, 3])}, r"n: \[1, 2\] → \[1, 3\]"),
        ({"seed": 1}, r"seed \(0 → 1\)"),
    ],
)
def test_resume_refuses_and_says_what_changed(measure, folder, change, words):
    before = (folder / store.TRIALS).read_bytes()
    with pytest.raises(InputError, match=words):
        measure(**{"setup": setup, "cases": grid(n=[1, 2])} | change, out=folder, resume=True)
    assert (folder / store.TRIALS).read_bytes() == before


@pytest.mark.parametrize(
    ("section", "name"), [("flags", "cudnn.allow_tf32"), ("software", "torch"), ("hardware", "cpu")]
)
def test_two_runs_tell_how_their_environments_differ(finished, section, name):
    other = copy.deepcopy(finished.manifest)
    was, other["environment"][section][name] = other["environment"][section][name], "other"
    assert obstacles_to_resuming(finished.manifest, other) == [f"{name} ({was} → other)"]


def test_a_fingerprint_follows_meaning_and_not_position(tmp_path):
    def digest(source, **names):
        namespace = {"scale": 2, "weights": torch.ones(2), "path": str(tmp_path / "a.txt")} | names
        exec(compile(source, f"cell {len(source)}", "exec"), namespace)
        return fingerprints({"f": namespace["f"]})

    def changed(other):
        return {name for name in first if first[name] != other[name]}

    (tmp_path / "a.txt").write_text("one")
    source = (
        "def helper(): return scale, path\ndef f(): return helper(), f, weights, 1 in {'a', 'b'}"
    )
    first = digest(source)
    assert not changed(digest(f"# a comment\n\n{source}"))
    assert digest("def f(x): return x.scale").keys() == {"f"}
    assert changed(digest(source, scale=3)) == {"scale"}
    assert changed(digest(source, weights=torch.zeros(2))) == {"weights"}
    assert changed(digest(source.replace("return scale", "return -scale"))) == {"helper"}
    (tmp_path / "a.txt").write_text("two")
    assert changed(digest(source)) == {"the file a.txt"}


def test_a_fingerprint_reaches_the_modules_behind_an_import(tmp_path, monkeypatch):
    def setup():
        import outer_helper

        return outer_helper.run

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "outer_helper.py").write_text("from inner_helper import run")
    (tmp_path / "inner_helper.py").write_text("run = int")
    first = fingerprints({"setup": setup})
    (tmp_path / "inner_helper.py").write_text("run = float")
    assert dict(first.items() - fingerprints({"setup": setup}).items()).keys() == {
        "the module inner_helper"
    }


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        (store.MANIFEST, lambda text: text[:20], "damaged"),
        (store.MANIFEST, lambda text: "[]", "damaged"),
        (store.MANIFEST, lambda text: json.dumps(json.loads(text) | {"format": 99}), "Upgrade"),
        (store.TRIALS, lambda text: "oops\n" + text, "line 1"),
        (store.TRIALS, lambda text: text.replace('"case":1', '"case":7'), "no case 7"),
    ],
)
def test_damage_is_named(folder, name, damage, words):
    (folder / name).write_text(damage((folder / name).read_text()))
    with pytest.raises(InputError, match=words):
        benchlib.load(folder)


@pytest.mark.parametrize("end", [b"\r\n", b"\r"])
def test_other_line_ends_lose_no_trial(measure, folder, end):
    path = folder / store.TRIALS
    path.write_bytes(saved := path.read_bytes().replace(b"\n", end))
    assert benchlib.load(folder).table().rounds.tolist() == [2, 2]
    measure(setup, grid(n=[1, 2]), out=folder, resume=True)
    assert path.read_bytes() == saved


def test_a_large_package_counts_by_its_files_and_its_objects_are_left_alone(tmp_path, monkeypatch):
    (package := tmp_path / "vast").mkdir()
    for number in range(201):
        (package / f"part{number}.py").touch()
    (package / "__init__.py").write_text(
        "class Lazy(dict):\n    def items(self): raise SystemExit('it imports every model')\n"
        "MODELS = Lazy()\nclass Auto:\n    known = MODELS"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from vast import Auto

    first = fingerprints({"setup": lambda: Auto})
    (package / "part7.py").write_text("changed = True")
    changed = dict(first.items() - fingerprints({"setup": lambda: Auto}).items())
    assert changed.keys() == {"the module vast"}


def test_a_value_that_many_paths_lead_to_is_walked_once():
    def nested(value):
        for _ in range(60):
            value = [value, value]
        return fingerprints({"value": value})

    assert nested(1) == nested(1) != nested(2)


def test_a_failure_does_not_store_the_home_folder(tmp_path, monkeypatch, place):
    home = Path(__file__).parent
    monkeypatch.setenv("HOME", str(home))

    def setup():
        return lambda: (home / "missing.txt").read_text()

    row = benchlib.measure(setup, out=tmp_path).table().iloc[0]
    assert "'~/missing.txt'" in row.reason and '"~/test_store.py"' in row.traceback
    assert str(home) not in (tmp_path / "trials.jsonl").read_text().replace(str(tmp_path), "")


def test_a_fingerprint_covers_a_packages_compiled_files(tmp_path, monkeypatch):
    def setup():
        import with_kernel

        return with_kernel.run

    monkeypatch.syspath_prepend(tmp_path)
    (package := tmp_path / "with_kernel").mkdir()
    (package / "__init__.py").write_text("run = int")
    kernel = package / f"kernel{importlib.machinery.EXTENSION_SUFFIXES[0]}"
    kernel.write_text("old")
    first = fingerprints({"setup": setup})
    kernel.write_text("rebuilt")
    assert fingerprints({"setup": setup}) != first


def test_one_element_of_a_column_has_a_fingerprint():
    values = torch.arange(12.0).reshape(3, 4)
    assert fingerprints({"x": values[:1, 1]}) != fingerprints({"x": values[:1, 2]})
