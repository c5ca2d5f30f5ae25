"""Each revision runs its own code, values and files, or has no time and says why."""

import linecache
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from repositories import SIDES, commit, git, write

import benchlib
from benchlib.report.margin import Gate

PACKAGE = """
import functools, json, pathlib, torch

N = VALUE
CONFIG = {"n": VALUE}
FROM_FILE = json.loads((pathlib.Path(__file__).parent / "n.json").read_text())

def one(): return 1
def eight(): return 8
def given(n): return n
def solve(config): return config["n"]
def optimize(x): x.fill_(VALUE)
def make(): return torch.tensor(VALUE)

def plain_decorator(function):
    def wrapper(): return function()
    return wrapper

@plain_decorator
def decorated(): return VALUE

@torch.jit.script
def scripted() -> int: return VALUE

def make_setup():
    n = VALUE
    return lambda: __import__("benchlib").Workload(int, details=lambda: {"seen": n})

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.n = VALUE

alias = one if VALUE == 1 else eight
bound = functools.partial(given, VALUE)
"""
SCRIPT = """
import benchlib, importlib.util, json, torch
{before}
def setup({parameters}):
    return benchlib.Workload(int, details=lambda: {{"seen": int({expression})}})
{after}
"""


def files(value):
    return {
        "mine/__init__.py": PACKAGE.replace("VALUE", str(value)),
        "mine/n.json": str(value),
        "tools/loose.py": f"def get(): return {value}",
    }


@pytest.fixture
def sides(measure, repository):
    """Runs a script where a 1 has become 8. Gives what each side saw, or the refusal."""

    def run(before, expression, parameters="", after="", as_cells=False):
        code = SCRIPT.format(**locals())
        name = f"<cell {hash(code)}>" if as_cells else str(repository / "bench.py")
        write({"bench.py": code})
        linecache.cache[name] = (0, None, code.splitlines(True), name)
        names = {"__name__": "__main__"} | ({"In": [code]} if as_cells else {})
        exec(compile(code, name, "exec"), names)
        try:
            table = measure(names["setup"], environments=SIDES, rounds=1).table()
        except benchlib.InputError as error:
            return str(error)
        return [row.seen if row.status == "ok" else row.reason for row in table.itertuples()]

    commit(files(1))
    write(files(8))
    return run


LOAD = (
    "def load():\n"
    "    spec = importlib.util.spec_from_file_location('loose', 'tools/loose.py')\n"
    "    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))\n"
    "    return module\n"
)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "expression"),
    [
        ("from mine import CONFIG, solve", "solve(CONFIG)"),
        ("from mine import N as size", "size"),
        ("from mine import *", "N"),
        ("try: from mine import N\nexcept ImportError: N = 0", "N"),
        ("import mine\nzero = 0", "mine.N + zero"),
        ("import mine\nsizes, k = {'a': [2**3, -8]}, 1", "mine.N * k + sum(sizes['a'])"),
        ("import mine\nk = 5\nif __name__ == '__main__': k = 1", "mine.N * k"),
        ("import mine\nfor k in [3, 1]: pass", "mine.N * k"),
        ("import mine\n@torch.no_grad()\ndef f(): return mine.N", "f()"),
        ("import mine, dataclasses as d\n@d.dataclass\nclass C: k: int = 1", "mine.N * C().k"),
        ("from math import pi\nimport mine\nrelu = torch.relu", "relu(mine.make()) + pi - 3"),
        ("from mine import alias", "alias()"),
        ("from mine import bound", "bound()"),
        ("from mine import decorated", "decorated()"),
        ("from mine import scripted", "scripted()"),
        ("from mine import FROM_FILE", "FROM_FILE"),
    ],
)
def test_what_is_imported_is_each_sides_own(sides, before, expression):
    assert sides(before, expression) == [1, 8]


def test_a_dtype_is_a_constant(sides):
    script = "import mine\nWIDE = torch.int16", "mine.N * WIDE.itemsize // narrow.itemsize"
    assert sides(*script, "narrow=torch.float16") == [1, 8]


def test_so_it_is_in_a_notebook_and_in_a_closure(sides):
    assert sides("from mine import N as size", "size", as_cells=True) == [1, 8]
    after = (
        "def make():\n    from mine import N\n"
        "    return lambda: benchlib.Workload(int, details=lambda: {'seen': N})\nsetup = make()"
    )
    assert sides("", "0", after=after) == [1, 8]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (("import mine\nnet = mine.Net()", "net.n"), "`net`"),
        (("x = torch.zeros(())", "x"), "`x`"),
        (("from mine import make\nx = make()", "x", "", "", True), "`x`"),
        (("import mine\nn = mine.N\nm = n * 1", "m"), "`m`"),
        (("import mine\nn = 8\nn = eval('mine.N')", "n"), "`n`"),
        (("import mine\nsizes = []\nsizes.append(mine.N)", "sizes[0]"), "`sizes`"),
        (("from mine import CONFIG\nCONFIG['n'] = 8", "CONFIG['n']"), "`CONFIG`"),
        (("import mine\nmine.N = 3", "mine.N"), "`mine`"),
        (("import mine\nif mine.N == 8: n = 8\nelse: n = 1", "n"), "`n`"),
        (("import mine\nx = 0\ndef load():\n global x; x = mine.N\nload()", "x"), "`x`"),
        (("import mine\nclass C: n = mine.N", "C.n"), "`n`"),
        (("import mine\nrun = mine.Net().forward", "run"), "`run`"),
        (("from mine import N", "n", "n=N"), "the default `N`"),
        (("import mine", "0", "", "setup = mine.make_setup()"), "__init__.py differs in git:main"),
        ((f"{LOAD}loose = load()", "loose.get()"), "loose.py differs in git:main"),
    ],
)
def test_any_other_value_is_refused_by_name(sides, script, words):
    refusal = sides(*script)
    assert words in refusal and "use the pytest plug-in" in refusal


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (
            ("import subprocess, sys", "8 + subprocess.call([sys.executable, '-V'])"),
            "another Python",
        ),
        (("", "json.load(open('mine/n.json'))"), "the working tree's mine/n.json"),
        ((LOAD, "load().get()"), "the working tree's tools/loose.py"),
    ],
)
def test_a_revision_that_uses_the_working_tree_has_no_time(sides, script, words):
    old, new = sides(*script)
    assert words in old and new == 8


HELPER = """
import functools, mine
def setup(n): return lambda: n
class Holder:
    def __init__(self, n): self.n = n
    def __call__(self): return lambda: self.n
def helper(function, **options):
    return measure({arguments}, environments=SIDES, rounds=1, check=False)
run = helper(mine.given, **mine.CONFIG)
"""


@pytest.mark.parametrize(
    ("arguments", "refused"),
    [
        ("lambda: lambda: function(**options)", "`options`"),
        ("functools.partial(setup, **options)", "its argument `n`"),
        ("Holder(**options)", "`self.n`"),
        ("setup, [dict(n=mine.Net())]", "a Net"),
        ("functools.partial(setup, n=3)", None),
        ("lambda: lambda: function(3)", None),
        ("setup, [options]", None),
    ],
)
def test_a_helper_cannot_pass_the_branchs_defaults_on(measure, repository, arguments, refused):
    commit(files(1))
    write(files(8) | {"bench.py": HELPER.format(arguments=arguments)})
    given = str(repository / "bench.py"), {"measure": measure, "SIDES": SIDES}, "bench"
    if refused:
        with pytest.raises(benchlib.InputError, match=f"uses {refused}, "):
            runpy.run_path(*given)
    else:
        assert set(runpy.run_path(*given)["run"].table().status) == {"ok"}


@pytest.mark.parametrize(
    ("use", "is_new"),
    [
        ("from mine import added\ndef setup(): return added", True),
        ("from mine.extra import added\ndef setup(): return added", True),
        ("import mine\ndef setup(): return mine.added", True),
        ("def setup():\n from mine import added\n return added", True),
        ("import mine\ndef setup(): return mine.broken", False),
    ],
)
def test_a_benchmark_of_a_new_function_passes_the_gate_as_new(measure, repository, use, is_new):
    broken = "def broken():\n from mine import added\n"
    commit({"mine/__init__.py": broken})
    added = "def added(): return 1"
    write({"mine/__init__.py": broken + added, "mine/extra.py": added, "bench.py": use})
    names = runpy.run_path(str(repository / "bench.py"), run_name="__main__")
    gate = Gate.of(measure(names["setup"], environments=SIDES), 0.03)
    assert gate.has_passed == ("1 benchmark is new" in gate.headline()) == is_new


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["benchlib-demo", ".cache/project", "torchinductor_notes"])
def test_the_name_of_the_projects_folder_does_not_matter(measure, repository, tmp_path, folder):
    commit({"n.json": "1"})
    write({"n.json": "8"})
    (tmp_path / folder).parent.mkdir(exist_ok=True)
    os.chdir(repository.rename(tmp_path / folder))

    def setup():
        return Path("n.json").read_text

    assert "working tree's n.json" in measure(setup, environments=SIDES).table().reason[0]
    measure(setup, out=tmp_path / "run")
    write({"n.json": "9"})
    with pytest.raises(benchlib.InputError, match=r"Can't resume.*n\.json"):
        measure(setup, out=tmp_path / "run", resume=True)


@pytest.mark.slow
@pytest.mark.both_places
def test_no_hook_runs_on_the_clock(measure, repository):
    commit({"hooks": ""})

    def setup():
        from benchlib.revisions import sources

        with Path("hooks.log").open("a") as log:
            log.write(str(sources._add_hook.cache_info().currsize))
        return int

    measure(setup, environments=SIDES, check=False)
    assert Path("hooks.log").read_text() == "11" + "0000"  # two pilots, and then two rounds


def test_a_function_of_two_names_is_refused_where_they_part(measure, repository):
    commit(files(1))
    write(files(8))
    mine = __import__("mine")
    run = measure(lambda f: f, benchlib.grid(f=[mine.alias]), environments=SIDES, rounds=1)
    with pytest.raises(AssertionError, match=r"mine\.alias and mine\.eight are one object"):
        run.assert_no_slower("5%")


@pytest.mark.parametrize(
    ("old", "seen"),
    [
        ("def work(): return 1\nK = 8", "bench.py differs"),
        ("def work(): return K\nK = 1", "bench.py differs"),
        ("def work(): return K\nK = 8\nprint('another line')", "[8, 8]"),
    ],
)
def test_a_script_may_differ_only_outside_what_is_timed(sides, old, seen):
    commit({"bench.py": SCRIPT.format(before=old, parameters="", expression="work()", after="")})
    assert seen in str(sides("def work(): return K\nK = 8", "work()"))


def test_a_changed_data_file_of_the_package_counts_as_a_change(measure, repository):
    commit(files(1))
    write({"mine/n.json": "8"})
    run = measure(lambda: __import__("mine").one, environments=SIDES, rounds=1)
    assert "same files" not in run.table().warnings[1]


def test_untracked_data_and_a_generated_version_are_shared_but_no_other_ignored_module(sides):
    write(
        {".gitignore": "_version.py\nmade.py", "mine/_version.py": "V = 3", "mine/made.py": "V = 3"}
    )
    write({"new.json": "2"})
    version = "__import__('mine._version')._version.V"
    assert sides("", f"json.load(open('new.json')) * {version}") == [6, 6]
    assert "git ignores mine.made" in sides("", "__import__('mine.made').made.V")[0]


def test_an_installed_copy_of_the_package_is_refused(sides, repository, tmp_path):
    shutil.copytree("mine", tmp_path / "site-packages/mine")
    sys.path[0] = str(tmp_path / "site-packages")
    assert "pip install -e" in sides("import mine", "mine.N")[0]


@pytest.fixture
def submodule(sides, tmp_path):
    git("init", "-qb", "main", inner := tmp_path / "inner")
    write({inner / "core.py": "V = 1", inner / ".gitignore": "_version.py"})
    git("add", "-A", cwd=inner), git("commit", "-qm", "first", cwd=inner)
    git("submodule", "add", "-q", inner, "mine_inner")
    commit({})


def test_a_submodule_is_found_after_a_move_and_asked_what_it_ignores(sides, submodule):
    write({"mine_inner/_version.py": "V = 3"})
    assert sides("", "__import__('mine_inner._version')._version.V") == [3, 3]
    git("mv", "mine_inner", "moved")
    assert sides("", "__import__('mine_inner.core').core.V")[0] == 1


def test_a_linked_worktree_has_the_submodule_or_the_reason(sides, submodule, tmp_path, repository):
    git("worktree", "add", "-q", "--detach", linked := tmp_path / "linked")
    os.chdir(linked)
    sys.path[0] = str(linked)
    assert sides("", "__import__('mine_inner.core').core.V")[0] == 1
    shutil.rmtree(repository / ".git/modules")
    assert "git submodule update" in sides("", "__import__('mine_inner.core').core.V")[0]


def test_a_link_out_of_the_tree_still_leads_there(sides, tmp_path):
    (tmp_path / "outside.json").write_text("5")
    Path("mine/link.json").symlink_to("../../outside.json")
    commit({})
    assert sides("import mine", "json.load(open(mine.__path__[0] + '/link.json'))") == [5, 5]


def test_only_the_large_files_that_differ_are_fetched(sides, tmp_path):
    git("config", "filter.lfs.clean", "cat")
    git("config", "filter.lfs.smudge", f"echo %f >> '{tmp_path}/fetched'; cat")
    commit({".gitattributes": "*.bin filter=lfs", "mine/same.bin": "10", "mine/other.bin": "1"})
    write({"mine/other.bin": "8"})
    total = "sum(json.load(open(f'{mine.__path__[0]}/{n}.bin')) for n in ('same', 'other'))"
    assert sides("import mine", total) == [11, 18]
    assert (tmp_path / "fetched").read_text().split() == ["mine/other.bin"]


def test_gits_whole_advice_is_passed_on(measure, repository, monkeypatch):
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    with pytest.raises(benchlib.InputError, match=r"dubious ownership.*safe\.directory"):
        measure(lambda: int, environments=SIDES)


FACTORY = """
import time, torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.pause = PAUSE

    def forward(self, x):
        time.sleep(self.pause)
        return super().forward(x)
"""


@pytest.mark.slow
def test_each_side_runs_the_model_notebooks_factory(cli, repository, root):
    config = (
        "model: mine_net.py:Net\ninput_shape: '2'\nbatch: 1\nmodes: inference\nthreads: 1\n"
        "rounds: 8\nseconds: 0.05"
    )
    notebook = (root / "notebooks/model.ipynb").read_text(encoding="utf-8")
    commit({"params/model/ci.yaml": config, "notebooks/model.ipynb": notebook})
    commit({"params/model/mine_net.py": FACTORY.replace("PAUSE", "0.002")})
    write({"params/model/mine_net.py": FACTORY.replace("PAUSE", "0.03")})
    done = cli("run", "params/model/ci.yaml", "--against", "HEAD", "--fail-over", 5, "--out", "o")
    assert done.returncode == 1, done.stderr
    assert "| slower |" in Path("o/summary.md").read_text(encoding="utf-8")


def example(root, words):
    page = (root / "docs/revisions.md").read_text(encoding="utf-8")
    (code,) = [
        block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if words in block
    ]
    return code


def solver(seconds):
    return {
        "mypackage.py": f"import time\ndef solve(x):\n    time.sleep({seconds})\n    return x + 1"
    }


@pytest.mark.slow
def test_the_docs_find_the_slow_commit(repository, root):
    for number, seconds in enumerate([0.005, 0.005, 0.005, 0.05, 0.05]):
        commit(solver(seconds) | {"number": str(number)})
    write({"find.py": example(root, "rev-list")})
    printed = subprocess.check_output([sys.executable, "find.py"], text=True)
    assert git("rev-parse", "--short", "HEAD~1") in printed.splitlines()[-1]
