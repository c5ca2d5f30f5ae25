"""Plain pytest, with suites as they are written for pytest-benchmark."""

import re
from pathlib import Path

import pytest
from repositories import write
from suites import run_pytest

import benchlib

SUITE = """
import pathlib, time, pytest

@pytest.mark.benchmark(group="sums", min_rounds=5, timer=time.time, warmup=False)
@pytest.mark.parametrize("n", [10_000, 10])
def test_sum(benchmark, n):
    assert benchmark(lambda values, function: function(values), range(n), function=sum) > 0
    benchmark.extra_info.update(size=n, rounds="mine")
    assert benchmark.disabled or benchmark.stats.stats.min <= benchmark.stats["max"]

def test_steps(benchmark, tmp_path):
    def setup():
        (tmp_path / "lock").touch(exist_ok=False)
        time.sleep(0.02)
        return ([3, 1],), {"reverse": True}

    def teardown(values, reverse):
        (tmp_path / "lock").unlink()
        time.sleep(0.02)

    assert benchmark.pedantic(sorted, setup=setup, teardown=teardown, rounds=3) == [3, 1]
    assert not (tmp_path / "lock").exists()

def test_once(benchmark, tmp_path):
    benchmark.group = "files"
    benchmark.pedantic((tmp_path / "new").mkdir)

def test_raising(benchmark):
    with pytest.raises(ZeroDivisionError):
        benchmark(divmod, 1, 0)
    with pytest.raises(RuntimeError, match="only once"):
        benchmark(int)

@pytest.mark.parametrize("bad", [{"rounds": 0}, {"iterations": 2, "setup": int}])
def test_bad_counts(benchmark, bad):
    with pytest.raises(ValueError):
        benchmark.pedantic(int, **bad)

def test_other():
    pass
"""
WHOSE = "def test_it(benchmark):\n    print('fixture of', type(benchmark).__module__)"


@pytest.fixture(autouse=True)
def suite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ini = "[pytest]\naddopts = --benchmark-columns min,mean --benchmark-warmup on --strict-markers"
    hook = "def pytest_benchmark_update_json(config, benchmarks, output_json): pass"
    write({"test_suite.py": SUITE, "pytest.ini": ini, "conftest.py": hook})


@pytest.mark.slow
@pytest.mark.both_places
def test_a_run_prints_its_times_and_is_stored(cli):
    done = run_pytest("--benchmark-out", "run", "-W", "error")
    assert done.returncode == 0 and "8 passed" in done.stdout, done.stdout
    rows = re.search(r"^sums +time +95% interval.*\n(.*)\n(.*)", done.stdout, re.MULTILINE)
    assert re.match(r"test_sum\[10\] .*s to .*s", rows[1]) and "[10000]" in rows[2]

    table = benchlib.load("run").table()
    assert table.status.tolist() == ["ok"] * 4
    assert table.group.fillna("").tolist() == ["sums", "sums", "", "files"]
    assert (table["size"][0], table.extra_rounds[0], table.calls[3]) == (10_000, "mine", 1)
    assert table.mean_s[2] < 0.01  # without the steps around the call
    assert "test_suite.py::test_steps" in cli("show", "run").stdout
    assert "test_sum[10]" in cli("diff", "run", "run").stdout
    assert "is taken" in run_pytest("--benchmark-out", "run").stdout


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        ("--benchmark-disable", "8 passed"),
        ("--benchmark-skip", "1 passed, 7 skipped"),
        ("-k other", "1 passed"),
        ("--benchmark-only --benchmark-skip -k not(sum)and(not(steps))and(not(once))", "1 skipped"),
    ],
)
def test_a_run_that_times_nothing_does_not_import_torch(options, outcome):
    check = "import sys\ndef pytest_unconfigure(): print('torch' in sys.modules)"
    write({"conftest.py": check})
    done = run_pytest(*options.split())
    assert outcome in done.stdout and done.stdout.endswith("False\n"), done.stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--benchmark-compare-fail mean:5%", "use --benchmark-against"),
        ("--benchmark-fail-over 3", "needs a revision"),
        ("--benchmark-against main --benchmark-fail-over much", "not a percentage"),
        ("--benchmark-only --benchmark-disable", "exclude each other"),
    ],
)
def test_bad_options_are_refused(options, words):
    done = run_pytest(*options.split())
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and words in done.stdout


@pytest.mark.parametrize("plugins", [("benchlib", "benchmark"), ("benchmark", "benchlib")])
@pytest.mark.parametrize(
    ("options", "owner"), [("", "pytest_benchmark"), ("--benchmark-out run", "benchlib")]
)
def test_both_plugins_may_be_installed(plugins, options, owner):
    write({"test_suite.py": WHOSE})
    done = run_pytest("-s", *options.split(), plugins=plugins)
    assert done.returncode == 0 and f"fixture of {owner}." in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("blocked", "owner"), [("benchlib", "pytest_benchmark"), ("benchmark", "benchlib")]
)
def test_either_installed_plugin_can_be_chosen(blocked, owner):
    write({"test_suite.py": WHOSE})
    done = run_pytest("-s", plugins=[f"no:{blocked}"], PYTEST_DISABLE_PLUGIN_AUTOLOAD="")
    assert done.returncode == 0 and f"fixture of {owner}." in done.stdout, done.stdout


@pytest.mark.slow
def test_xdist_leaves_benchmarks_untimed_unless_they_are_asked_for():
    options, plugins = ["-n", "1", "-k", "once"], ["benchlib", "xdist"]
    assert "Under xdist, benchmarks are not timed" in run_pytest(*options, plugins=plugins).stdout
    assert run_pytest(*options, "--benchmark-out", "run", plugins=plugins).returncode == 0
    assert Path("run/trials.jsonl").exists()


def test_a_group_or_extra_info_hides_no_column():
    test = (
        "def test_it(benchmark):\n    benchmark.group = 'calls'\n"
        "    benchmark.extra_info['time'] = 'noon'\n    benchmark.pedantic(int)"
    )
    write({"test_suite.py": test})
    done = run_pytest()
    assert re.search(r"^test_it +[\d.]+ \w?s +1 +noon", done.stdout, re.MULTILINE), done.stdout
