"""Real workers. Nothing here depends on how fast the machine is."""

import ctypes
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import threadpoolctl
import torch

import benchlib
from benchlib import InputError, Workload, grid
from benchlib.machine import quotas
from benchlib.machine.switches import read_flags

pytestmark = pytest.mark.both_places

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def nothing():
    return lambda: None


def reporting(**facts):
    return Workload(lambda: None, details=lambda: facts)


def test_the_table_and_the_samples(measure):
    def scale(n, dtype):
        x = torch.ones(n, dtype=dtype)
        phases = {"forward": lambda: x * 2, "total": lambda y: y.sum()}
        return Workload(phases=phases, flops=lambda: 2 * n, items=n)

    run = measure(scale, grid(n=[8, 16], dtype=torch.float64), rounds=3)
    table, samples = run.table(), run.samples()
    assert table[["benchmark", "n", "dtype", "status", "flops", "rounds"]].values.tolist() == [
        ["scale", 8, "torch.float64", "ok", 16, 3],
        ["scale", 16, "torch.float64", "ok", 32, 3],
    ]
    assert ((table.low_s <= table.mean_s) & (table.mean_s <= table.high_s)).all()
    assert table.peak_bytes.isna().all()
    assert np.allclose(samples.time_s, samples.forward_s + samples.total_s, rtol=1e-4, atol=0)
    counted = samples[(samples.n == 8) & samples.counted]
    turns = counted.groupby(["round", "turn"]).time_s.mean()  # a turn may hold several samples
    assert table.mean_s[0] == pytest.approx(turns.mean())
    medians = counted.groupby("round").time_s.median()
    assert table.median_s[0] == pytest.approx(np.exp(np.log(medians).mean()))


@pytest.mark.slow
def test_fresh_processes_gives_each_round_its_own_with_the_same_inputs(measure, tmp_path):
    def setup():
        with (tmp_path / "log").open("a") as log:
            print(os.getpid(), torch.rand(1).item() + np.random.rand(), file=log)
        return lambda: None

    measure(setup, rounds=4, fresh_processes=True)
    pids, draws = zip(*map(str.split, (tmp_path / "log").read_text().splitlines()), strict=True)
    assert len({*pids, str(os.getpid())}) == len(pids) + 1 >= 6
    assert len(set(draws)) == 1


def test_one_sample_gives_no_interval(measure):
    row = measure(lambda: lambda: time.sleep(0.02), rounds=1, seconds=0.001).table().iloc[0]
    assert row.median_s >= 0.02
    assert row[["low_s", "high_s", "std_s"]].isna().all()
    assert "no interval" in row.warnings


@pytest.mark.filterwarnings("ignore:.*threads share")
@pytest.mark.parametrize("threads", [1, 2])
def test_threads_reach_every_library_and_leave_the_caller_alone(measure, threads):
    pytest.importorskip("numba")

    def setup():
        import numba
        import scipy.linalg  # noqa: F401  (it loads a BLAS of its own)

        pools = {info["num_threads"] for info in threadpoolctl.threadpool_info()}
        return reporting(
            torch=torch.get_num_threads(), numba=numba.get_num_threads(), pools=sorted(pools)
        )

    before = torch.get_num_threads(), dict(os.environ)
    row = measure(setup, threads=threads, rounds=1).table().iloc[0]
    assert (row.torch, row.numba, row.pools) == (threads, threads, f"({threads})")
    assert (torch.get_num_threads(), dict(os.environ)) == before


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}),
        (
            "3:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "150000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_the_default_threads_follow_quota_and_affinity(tmp_path, monkeypatch, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert quotas.usable_cores(tmp_path) == 1.5
    assert quotas.default_threads(1.5) == 1
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(1))
    assert quotas.usable_cores(tmp_path) == 1


def test_more_threads_than_cores_warns(measure, monkeypatch):
    monkeypatch.setattr("benchlib.timing.request.usable_cores", lambda: 1.5)
    assert measure(nothing).manifest["settings"]["threads"] == 1
    with pytest.warns(UserWarning, match="2 threads share the 1.5 cores"):
        assert "Lower `threads`" in measure(nothing, threads=2).table().warnings[0]


@pytest.mark.parametrize(("factor", "word"), [(1e-20, "zeros|denormals"), (1e20, "inf")])
def test_decaying_data_warns_unless_it_is_reset(measure, factor, word):
    def setup(reset):
        x = torch.ones(100)

        def step():
            x.mul_(factor)

        return Workload(step, reset=(lambda: x.fill_(1)) if reset else None)

    warned = measure(setup, grid(reset=[False, True])).table().warnings
    assert warned.str.contains(f"turned x into (?:{word})").tolist() == [True, False]


@linux_only
def test_every_case_meets_the_allocator_of_a_program_that_has_freed_a_large_block(measure):
    def setup(megabytes):
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_size_t
        # glibc marks a block that it got from mmap, which it stops doing after a larger free.
        mapped = ctypes.c_size_t.from_address(libc.malloc(20 << 20) - 8).value & 2
        return Workload(lambda: np.ones(megabytes << 17), details=lambda: {"mapped": mapped})

    tables = [measure(setup, grid(megabytes=order)).table() for order in ([4, 24], [24, 4])]
    assert {value for table in tables for value in table.mapped} == {0}


@linux_only
def test_peak_memory_is_what_a_call_adds(measure, forks):
    def setup(mib):
        held = torch.ones(8 << 20)
        return lambda: torch.ones(mib << 18).sum() + held[0]

    table = measure(setup, grid(mib=[4, 64]), memory=True, rounds=1).table()
    assert (table.peak_bytes / 2**20).tolist() == pytest.approx([4, 64], abs=1.5)
    assert (table.held_bytes / 2**20).tolist() == pytest.approx([32, 32], abs=4)


def test_the_callers_switches_reach_the_worker_and_secrets_stay_out(measure, monkeypatch):
    def setup():
        return reporting(on=torch.backends.mkldnn.enabled, tune=torch.backends.cudnn.benchmark)

    monkeypatch.setenv("MY_TOKEN", "hunter2")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    run = measure(setup)
    assert run.table()[["on", "tune"]].values.tolist() == [[True, True]]
    assert run.manifest["environment"]["flags"]["cudnn.benchmark"] is True
    assert "hunter2" not in str(run.manifest)


def test_in_process_mode_raises_and_restores_the_caller(measure):
    def setup():
        torch.backends.mkldnn.enabled = False
        return reporting(pid=os.getpid(), threads_seen=torch.get_num_threads())

    before = read_flags(), torch.get_num_threads(), torch.get_rng_state().tolist()
    row = measure(setup, in_process=True, threads=1).table().iloc[0]
    with pytest.raises(ZeroDivisionError):
        measure(lambda: 1 / 0, in_process=True)
    assert (row.pid, row.threads_seen) == (os.getpid(), 1)
    assert (read_flags(), torch.get_num_threads(), torch.get_rng_state().tolist()) == before


@pytest.mark.slow
def test_workers_can_be_spawned_where_fork_is_unsafe(measure, no_fork):
    row = measure(lambda: reporting(parent=os.getppid()), rounds=1, apart=True).table().iloc[0]
    assert (row.status, row.parent) == ("ok", os.getpid())


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_may_import_a_module_that_computes(tmp_path):
    (tmp_path / "helper.py").write_text("import torch\nX = torch.ones(1 << 20).add(1)\n")
    (tmp_path / "script.py").write_text(
        "import benchlib, helper\nprint('started')\n"
        "run = benchlib.measure(lambda: lambda: helper.X + 1, rounds=1, timeout=30)\n"
        "print(repr(run))"
    )
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.stdout == "started\n<Run: 1 ok>\n", done.stderr


def test_what_the_workload_prints_is_shown_once(measure, capsys, forks):
    measure(lambda: print("hello") or (lambda: None), rounds=3)
    assert capsys.readouterr().err == "hello\n"


def test_several_set_ups_share_a_run(measure):
    setups = {"a": lambda n: reporting(got=n), "b": lambda: reporting(got=0)}
    table = measure(setups, [{"benchmark": "a", "n": 7}, {"benchmark": "b"}]).table()
    assert table[["benchmark", "got"]].values.tolist() == [["a", 7], ["b", 0]]
    assert table.n.astype(str)[0] == "7"


@pytest.mark.parametrize(
    ("cases", "options", "message"),
    [
        (grid(bacth=1), {}, "Did you mean 'batch'"),
        ([{}], {}, "missing a required argument: 'batch'"),
        ([], {}, "no cases"),
        ({"batch": 1}, {}, "list of dicts"),
        (grid(batch=1, status=1), {}, "can't be named 'status'"),
        (grid(batch=1, threads=0), {}, "'threads'"),
        ([{"batch": (n for n in ())}], {"environments": ["current", "A=1"]}, "Can't send the"),
        (grid(batch=1), {"rounds": 0}, "'rounds'"),
        (grid(batch=1), {"rounds": True}, "'rounds'"),
        (grid(batch=1), {"seconds": float("nan")}, "'seconds'"),
        (grid(batch=1), {"thread": 1}, "Did you mean 'threads'"),
        (grid(batch=1), {"device": "gpu"}, "cpu, cuda"),
        (grid(batch=1), {"device": "cuda:99"}, "'cuda:99' is absent"),
        (grid(batch=1), {"cold_cache": True}, "needs device='cuda'"),
    ],
)
def test_bad_input_stops_before_any_set_up(tmp_path, cases, options, message):
    def setup(batch):
        (tmp_path / "ran").touch()

    with pytest.raises(InputError, match=message):
        benchlib.measure(setup, cases, out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="host memory is measured on Linux")
def test_weights_that_are_mapped_from_a_file_count_as_held(measure, tmp_path, forks):
    torch.save(torch.ones(8 << 20), tmp_path / "weights.pt")

    def setup():
        return torch.load(tmp_path / "weights.pt", mmap=True, weights_only=True).sum

    assert measure(setup, memory=True).table().held_bytes[0] == pytest.approx(32 << 20, rel=0.1)


@pytest.mark.slow
def test_each_phase_has_its_own_interval_and_items_have_their_name(measure):
    import time

    from benchlib.report import tables

    def setup(decode, forward_low_s):
        steps = {"forward": lambda: time.sleep(0.004), "decode": lambda: time.sleep(decode) or 1}
        return benchlib.Workload(phases=steps, items=8, item_name="tokens")

    cases = benchlib.grid(decode=[0.02, 0.001], forward_low_s="mine")
    run = measure(setup, cases, compare="decode", rounds=6, seconds=0.3)
    row = run.table().iloc[1]
    assert row.decode_low_s <= row.decode_s <= row.decode_high_s
    assert row.decode_speedup > row.speedup > row.forward_speedup
    assert row.decode_speedup_low <= row.decode_speedup <= row.decode_speedup_high
    assert (row.decode_verdict, row.forward_low_s) == ("faster", "mine")
    assert {"tokens/s", "decode speed-up, 95%"} <= set(tables.readable(run))


def test_a_group_that_lacks_the_named_baseline_gets_no_speedup(measure):
    cases = grid(n=1, variant=["a", "b"]) + grid(n=2, variant=["a", "c"])
    table = measure(lambda n, variant: lambda: n, cases, compare="variant").table(baseline="b")
    assert table.speedup.notna().tolist() == [True, True, False, False]


def test_the_largest_seed_works(measure, place):
    run = benchlib.compare(abs, abs, np.random.rand, seed=2**32 - 2, rounds=2, seconds=0.004).run
    assert run.table().status.tolist() == ["ok", "ok"]
