"""A fork of the caller leaves the caller's things alone, and is never timed without its threads."""

import asyncio
import concurrent.futures
import contextlib
import gc
import io
import logging
import mmap
import multiprocessing
import os
import queue
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import benchlib
from benchlib import grid
from benchlib.timing.processes import serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

QUICK = {"rounds": 2, "seconds": 0.004}


def place_of(function, **settings):
    """Where the function is compared with itself."""
    result = benchlib.compare(function, function, **QUICK | settings)
    assert result.speedup, result
    (place,) = {stored.place for stored in result.run.history.all_rounds}
    return place


@contextlib.contextmanager
def running(work):
    """Repeats the work in a thread."""
    has_ended = threading.Event()

    def repeat():
        while not has_ended.is_set():
            work()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def test_a_fork_has_all_its_threads_after_parallel_work_in_the_caller(measure):
    x = torch.randn(500, 500, requires_grad=True)
    (x @ x).sum().backward()
    x.detach().numpy() @ x.detach().numpy()
    run = measure(lambda: lambda: x @ x, threads=2, seconds=0.1)
    found = {(r.why_no_fork, r.trials[0].active_threads) for r in run.history.all_rounds}
    assert found == {("", 2)}


def executor(stack):
    pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
    return lambda: pool.submit(abs, 1).result()


def producer(stack):
    items = queue.Queue()
    stack.enter_context(running(lambda: (items.empty() and items.put(1)) or time.sleep(0.001)))
    return lambda: items.get()


def event_loop(stack):
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    for last_step in (loop.close, thread.join, lambda: loop.call_soon_threadsafe(loop.stop)):
        stack.callback(last_step)
    return lambda: asyncio.run_coroutine_threadsafe(asyncio.sleep(0, 1), loop).result(timeout=3)


def onnx_runtime(stack):
    runtime, file, x = pytest.importorskip("onnxruntime"), io.BytesIO(), torch.ones(64, 512)
    torch.onnx.export(torch.nn.Linear(512, 512), (x,), file, input_names=["x"], dynamo=False)
    (options := runtime.SessionOptions()).intra_op_num_threads = 2
    session = runtime.InferenceSession(file.getvalue(), options)
    return lambda: session.run(None, {"x": x.numpy()})


def tokenizer(stack):
    library = pytest.importorskip("tokenizers")
    words = library.Tokenizer(library.models.WordLevel({"a": 1, "?": 2}, "?"))
    return lambda: len(words.encode_batch(["a"] * 64))


def inter_op_pool(stack):
    unit = torch.jit.CompilationUnit(
        "def inner(x):\n return x + 1\n"
        "def outer(x):\n return torch.jit.wait(torch.jit.fork(inner, x))\n"
    )
    return lambda: unit.outer(torch.ones(1))


def socket_pair(stack):
    ours, theirs = map(stack.enter_context, socket.socketpair())
    return lambda: ours.send(b"1") and theirs.recv(1)


def database(stack):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    db = stack.enter_context(contextlib.closing(sqlite3.connect(f"{folder}/db")))
    db.executescript("pragma synchronous = off; create table t (n); insert into t values (1)")
    return lambda: db.executescript("update t set n = 2") and 1


def loader(stack):
    batches = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True)
    stack.callback(lambda: batches._iterator._shutdown_workers())
    return lambda: list(batches)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        executor,
        producer,
        event_loop,
        onnx_runtime,
        tokenizer,
        inter_op_pool,
        socket_pair,
        database,
        loader,
    ],
)
def test_only_work_that_needs_the_callers_threads_or_connections_runs_there(make):
    with contextlib.ExitStack() as stack:
        (function := make(stack))()
        assert place_of(function) == "caller"
        assert place_of(lambda: torch.ones(1 << 17).sum()) == "fork"
        function()


@pytest.mark.slow
@pytest.mark.parametrize(
    "work",
    [
        lambda: torch.randn(300_000),
        lambda: np.ones((300, 300)) @ np.ones((300, 300)),
        lambda: sum(range(1000)),
        lambda: logging.getLogger("nobody").info("a line"),
    ],
    ids=["torch", "BLAS", "Python", "logging"],
)
def test_a_busy_thread_of_the_callers_neither_hangs_a_fork_nor_is_hung_by_it(work):
    with running(work):
        assert {place_of(lambda: torch.randn(300, 300).sum(), rounds=1) for _ in range(3)} == {
            "fork"
        }


def test_nothing_is_printed_or_written_twice(measure, tmp_path, capfd):
    logger = logging.Logger("mine")
    logger.addHandler(logging.StreamHandler(sys.stderr))
    print("before", end="")
    with (tmp_path / "log").open("w") as log:
        log.write("pending")
        assert (
            place_of(lambda: logger.error("logged") or print(1, file=log, flush=True) or 1)
            == "fork"
        )
    assert (tmp_path / "log").read_text() == "pending"
    printed = capfd.readouterr()
    assert (printed.out, printed.err.count("logged")) == ("before", 1)


def test_each_round_reads_a_file_from_where_the_caller_is(measure, tmp_path):
    (tmp_path / "data").write_bytes(b"abc")
    with (tmp_path / "data").open("rb", 0) as file:
        file.read(1)

        def setup():
            assert file.read(1) == b"b"
            return int

        assert measure(setup).table().status[0] == "ok"
        assert file.read() == b"bc"


def test_shared_memory_and_mapped_files_stay_as_they_were(tmp_path):
    batch, mapped = torch.zeros(9).share_memory_(), np.memmap(tmp_path / "m", "u1", "w+", shape=9)
    nameless = np.frombuffer(mmap.mmap(-1, 8))
    assert place_of(lambda: mapped.fill(1) or nameless.fill(1) or batch.fill_(1)) == "fork"
    assert not (batch.any() or mapped.any() or nameless.any())


def test_a_crash_is_not_repeated_in_the_caller_for_a_word_in_its_stack():
    crash = eval(compile("lambda: __import__('ctypes').string_at(0)", "a forked repo.py", "eval"))
    with pytest.raises(RuntimeError, match="crashed"):
        benchlib.compare(int, crash, **QUICK)


def test_the_callers_garbage_is_not_finalized_in_a_fork():
    gc.disable()
    try:
        cycle = [tempfile.TemporaryDirectory()]
        cycle.append(cycle)
        folder = Path(cycle[0].name)
        del cycle
        assert place_of(lambda: gc.collect() >= 0) == "fork"
        assert folder.exists()
    finally:
        gc.enable()


def test_no_process_or_descriptor_is_left(measure):
    def held():
        return psutil.Process().num_fds(), set(psutil.Process().children(recursive=True))

    measure(lambda: int)
    before = held()
    measure(lambda n: time.sleep(0.03) or int, grid(n=[1, 2]))
    assert held() == before


def test_a_caller_that_ignores_its_children_can_measure():
    code = (
        "import benchlib, signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
        "print(repr(benchlib.measure(lambda: int, rounds=2, seconds=0.004)))"
    )
    assert "1 ok" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.slow
def test_a_long_comparison_shows_its_ratio_so_far(capsys, monkeypatch):
    monkeypatch.setenv("BENCHLIB_PROGRESS", "terminal")  # a log gets only the first line
    benchlib.compare(os.getuid, os.getuid, rounds=8, seconds=1.5)
    assert "so far" in capsys.readouterr().err


def test_the_caller_serves_if_its_fork_finds_a_lock_taken(monkeypatch):
    monkeypatch.setattr(serving, "apply_job", lambda job: threading.Event().wait())
    monkeypatch.setattr("benchlib.timing.processes.starters._FIRST_ANSWER_S", 0.1)
    assert place_of(os.getuid) == "caller"


def test_the_place_is_chosen_for_the_whole_grid_before_any_timing(measure):
    with contextlib.ExitStack() as stack:
        (function := executor(stack))()
        run = measure(lambda n: function if n == 2 else int, grid(n=[1, 2, 3]))
    assert run.table().status.tolist() == ["ok"] * 3
    assert {stored.place for stored in run.history.all_rounds} == {"caller"}
    assert "holds a ThreadPoolExecutor" in run.method()


def test_one_candidates_bad_descriptor_and_anothers_crash_cost_a_row_each():
    def bad_descriptor():
        raise OSError(9, "Bad file descriptor")

    run = benchlib.compare(int, [bad_descriptor, lambda: os._exit(3), lambda: 0], **QUICK)
    assert run.table().status.tolist() == ["ok", "error", "crashed", "ok"]


@pytest.mark.parametrize(
    ("fault", "status"),
    [(lambda: 0, "mismatch"), (lambda: 1 / 0, "error"), (lambda: os._exit(3), "crashed")],
)
def test_a_failure_in_the_first_round_alone_is_the_cases_result(tmp_path, fault, status):
    x = torch.ones(20_000)

    def candidate():
        (tmp_path / str(os.getpid())).touch()
        is_first_round = len(list(tmp_path.iterdir())) == 2  # after the pilot's process
        return fault() if is_first_round else x.sum()

    run = benchlib.compare(x.sum, [candidate], **QUICK | {"rounds": 3, "fresh_processes": True})
    assert run.table().status.tolist() == ["ok", status]


def test_a_side_is_suspended_with_its_children_between_its_turns(measure, tmp_path):
    def setup(variant):
        (tmp_path / variant).write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '60']).pid}")

        def call():
            other = tmp_path / "ab".replace(variant, "")
            for pid in map(int, other.read_text().split() if other.exists() else ()):
                with contextlib.suppress(psutil.Error):
                    (tmp_path / f"{psutil.Process(pid).status()} {pid}").touch()

        return call

    measure(setup, grid(variant=["a", "b"]), compare="variant", check=False)
    last = " ".join((tmp_path / variant).read_text() for variant in "ab").split()
    assert all((tmp_path / f"stopped {pid}").exists() for pid in last)


COMPILES_AND_THEN_TRAINS = """
import torch, benchlib

model, x = torch.nn.Linear(2, 2), torch.ones(2)
torch.compile(model, backend="eager")(x).sum().backward()
run = benchlib.measure(lambda: lambda: model(x).sum().backward(), rounds=2, seconds=0.004)
print(run.table().status[0])
"""


@pytest.mark.slow
def test_a_backward_works_after_the_caller_has_compiled_and_trained():
    command = [sys.executable, "-c", COMPILES_AND_THEN_TRAINS]
    assert subprocess.check_output(command, text=True).split() == ["ok"]


def test_a_killed_loaders_workers_leave_no_folder(monkeypatch):
    def setup():
        batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
        return lambda: next(batches)

    with tempfile.TemporaryDirectory() as short:  # the path of a socket must be short
        monkeypatch.setenv("TMPDIR", short)
        monkeypatch.setattr(tempfile, "tempdir", short)
        monkeypatch.delitem(multiprocessing.current_process()._config, "tempdir", raising=False)
        run = benchlib.measure(setup, rounds=1, seconds=0.004)
        assert run.results[0].status == "ok"
        assert not list(Path(short).glob("pymp-*"))
