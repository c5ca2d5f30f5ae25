import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fake_machine import FakeMachine
from hypothesis import settings
from repositories import git

import benchlib
from benchlib.timing.fork_safety import obstacle_to_forking
from benchlib.timing.host_state import HostState

EXAMPLES = int(os.environ.get("BENCHLIB_TEST_EXAMPLES", 60))  # raise it to fuzz for longer
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=EXAMPLES, database=None
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_locks(tmp_path_factory):
    """The tests time nothing, so they need not wait for a real run."""
    os.environ["BENCHLIB_LOCK_DIR"] = str(tmp_path_factory.mktemp("locks"))


@pytest.fixture(scope="session", autouse=True)
def autograd_without_threads():
    """If the first backward came after a test's torch.compile, no later test could fork."""
    if not Path("/dev/nvidiactl").exists():
        torch.ones(1, requires_grad=True).sum().backward()


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def data():
    if not (folder := os.environ.get("BENCHLIB_TEST_DATA")):
        pytest.skip("BENCHLIB_TEST_DATA does not name a folder of real data")
    return Path(folder)


@pytest.fixture(scope="session")
def measure():
    """`benchlib.measure` with the least work that still gives an interval."""

    def quick(*arguments, **options):
        return benchlib.measure(*arguments, **{"rounds": 2, "seconds": 0.004} | options)

    return quick


@pytest.fixture
def no_fork(monkeypatch):
    monkeypatch.setenv("BENCHLIB_FORK", "0")


@pytest.fixture(params=["fork", "caller"])
def place(request, monkeypatch):
    monkeypatch.setenv("BENCHLIB_FORK", "0" if request.param == "caller" else "1")
    return request.param


@pytest.fixture
def interruptible():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def forks(monkeypatch):
    """For a test that needs them, in a file whose other tests run in both places."""
    monkeypatch.setenv("BENCHLIB_FORK", "1")
    if obstacle := obstacle_to_forking([]):
        pytest.skip(obstacle)


@pytest.fixture(autouse=True)
def either_place(request, monkeypatch):
    if getattr(request, "param", None) == "caller":
        monkeypatch.setenv("BENCHLIB_FORK", "0")


def pytest_generate_tests(metafunc):
    has_own_place = {"place", "no_fork", "forks"} & set(metafunc.fixturenames)
    if metafunc.definition.get_closest_marker("both_places") and not has_own_place:
        metafunc.parametrize("either_place", ["fork", "caller"], indirect=True)


@pytest.fixture
def machine(monkeypatch, no_fork):
    """Measurements then run in this process, on the clock of this `FakeMachine`."""
    fake = FakeMachine()
    faked = functools.partial(HostState, clock=fake.clock, open_wait_meter=lambda: fake)
    monkeypatch.setattr("benchlib.timing.placement.HostState", faked)
    return fake


@pytest.fixture(scope="session")
def cli():
    def call(*arguments, cwd=None, env=None):
        command = [sys.executable, "-m", "benchlib", *map(str, arguments)]
        return subprocess.run(
            command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True
        )

    return call


@pytest.fixture(scope="session")
def simulated_gpu(root):
    """The variables under which a new Python has the simulated GPU."""
    return {"PYTHONPATH": os.pathsep.join([str(root / "tests/simulated_gpu"), str(root)])}


@pytest.fixture
def project(tmp_path):
    """A folder, with a space in its name, that holds one small notebook and its config."""
    import nbformat  # the CUDA tests must run on a machine without Jupyter

    folder = tmp_path / "my project"
    (folder / "notebooks").mkdir(parents=True)
    (folder / "params/tiny").mkdir(parents=True)
    (folder / "params/tiny/quick.yaml").write_text("n: 1,2\n")
    code = nbformat.v4.new_code_cell
    cells = [
        nbformat.v4.new_markdown_cell("# Tiny"),
        code(
            "from __future__ import annotations\nn: list[Count] = 1\nnote: str = 'plain'\n"
            "source: Any = None\nout = None\nresume = False\n"
            "rounds = 2\nseconds = 0.004",
            metadata={"tags": ["parameters"]},
        ),
        code(
            "import pathlib, sys\nimport benchlib\nfrom benchlib import notebook\n"
            "from typing import Any\nfrom benchlib.notebook import Count\n"
            "parameters = notebook.read_parameters('tiny', globals())\n"
            "if source:\n    note = pathlib.Path(source).read_text()"
        ),
        code("def tiny(n, note):\n    step = 1 / (n - 13)\n    return lambda: step"),
        code(
            "run = benchlib.measure(tiny, benchlib.grid(n=n, note=note), **parameters.settings())"
        ),
        code("notebook.findings(run, [f'Ran {note} on {sys.executable}.'])"),
        code("notebook.table(run)"),
        code("notebook.footer(run, parameters)"),
    ]
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    nbformat.write(notebook, folder / "notebooks/tiny.ipynb")
    return folder


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """An empty one, as the working folder. Its modules' names must begin with "mine"."""
    (folder := tmp_path / "my repository").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [str(folder), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    git("init", "-qb", "main")
    yield folder
    for name in [name for name in sys.modules if name.startswith("mine")]:
        del sys.modules[name]
