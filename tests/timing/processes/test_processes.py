"""Templates that die, children that stray, and folders that fill up."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from benchlib import InputError, Workload, grid
from benchlib.machine import lock, quotas
from benchlib.sparse import layouts

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's templates")


@pytest.mark.parametrize("setups_before", [1, 4])
def test_a_killed_template_costs_one_row_at_most(measure, tmp_path, setups_before):
    def setup(n):
        with (tmp_path / "count").open("ab") as count:
            if count.tell() == setups_before:
                count.write(b".")
                count.flush()
                os.kill(os.getppid(), signal.SIGKILL)
                signal.pause()
            count.write(b".")
        return lambda: 1

    table = measure(setup, grid(n=[1, 2, 3]), compare="n", apart=True).table()
    assert (table.status != "ok").sum() <= 1


def test_a_child_in_a_new_session_ends_with_the_run(measure, tmp_path):
    def setup():
        child = subprocess.Popen(["sleep", "60"], start_new_session=True)
        (tmp_path / str(child.pid)).touch()
        return int

    measure(setup)
    children = [int(file.name) for file in tmp_path.iterdir()]
    running = [pid for pid in children if psutil.pid_exists(pid)]
    assert len(children) >= 2
    assert all(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE for pid in running)


def test_printing_takes_no_room_and_its_end_is_kept(measure):
    def setup():
        for _ in range(30):
            print("x" * 2**20)
        assert os.fstat(1).st_size < 2**20
        print("last words", flush=True)
        os._exit(3)

    row = measure(setup).table().iloc[0]
    assert row.reason == "The process exited with code 3."
    assert row.traceback.endswith("last words")


def test_a_full_temporary_folder_is_named_and_no_case_is_blamed(measure):
    def setup(n):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        return lambda: torch.ones(10_000)

    with pytest.raises(InputError, match=r"Can't write to .*benchlib-.*set TMPDIR"):
        measure(setup, grid(n=[1, 2]), compare="n")


def test_the_lock_works_where_it_needs_a_writable_file(monkeypatch, recwarn):
    real, taken = fcntl.flock, []

    def as_on_nfs(file, operation):
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        taken.append(operation)
        real(file, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    with lock.holding(lock.TIMING):
        assert taken == [fcntl.LOCK_EX | fcntl.LOCK_NB]
    assert not recwarn


@pytest.mark.parametrize(
    ("membership", "folder", "names", "prefix"),
    [
        ("0::/job", "job", ("memory.max", "memory.current"), ""),
        (
            "4:memory:/job",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_",
        ),
    ],
)
def test_only_what_a_control_group_has_left_is_free(tmp_path, membership, folder, names, prefix):
    mib = 2**20
    files = dict(zip(names, (40 * mib, 35 * mib), strict=True))
    files["memory.stat"] = f"anon 1\n{prefix}inactive_file {5 * mib}"
    files = {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        Path(tmp_path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, name).write_text(str(text))
    assert (quotas.total_memory(tmp_path), quotas.usable_memory(tmp_path)) == (40 * mib, 10 * mib)


def test_a_dense_form_must_fit_what_is_left(monkeypatch):
    assert layouts.fits_dense((1000, 1000))
    monkeypatch.setattr(layouts, "usable_memory", lambda: 10 * 2**20)
    assert not layouts.fits_dense((1000, 1000))


@pytest.mark.filterwarnings("ignore:This DataLoader")
@pytest.mark.parametrize("persistent", [False, True])
def test_memory_is_missing_when_child_processes_do_the_work(measure, persistent):
    def setup():
        loader = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=persistent)
        return lambda: list(loader)

    row = measure(setup, memory=True, rounds=1).table().iloc[0]
    assert row.status == "ok"
    assert row.isna().peak_bytes
    assert "child processes" in row.warnings


def test_a_child_of_the_setup_that_has_ended_leaves_the_figure(measure):
    def setup():
        subprocess.run(["true"])
        return Workload(lambda: torch.ones(2**22))

    assert measure(setup, memory=True, rounds=1).table().peak_bytes[0] > 2**23


@pytest.mark.skipif(torch.__version__ < "2.14", reason="an older pool is left alone")
def test_no_two_threads_can_race_to_renew_torchs_pool_in_a_fork(measure):
    def setup():
        before = psutil.Process().num_threads()
        torch.set_num_threads(2)  # as each thread does at its first operator
        started = psutil.Process().num_threads() - before
        return Workload(int, details=lambda: {"started": started})

    assert measure(setup, threads=2).table().started[0] == 0


def test_a_fork_starts_its_own_fork_server():
    program = """
import multiprocessing, benchlib

def work():
    process = multiprocessing.get_context("forkserver").Process(target=int)
    process.start(), process.join()
    return 1 / (process.exitcode == 0)

work()
run = benchlib.measure(lambda: work, rounds=1, seconds=0.01, progress=False)
print(run.results[0].reason or run.history.all_rounds[0].place, work())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "fork 1.0\n"
