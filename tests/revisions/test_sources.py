"""The files and programs that a process is seen to use."""

import contextlib
import subprocess
import sys

import pytest

from benchlib.revisions import sources


@pytest.mark.parametrize(
    ("mode", "is_input"), [("rb", True), ("r+b", True), ("wb", False), ("a+b", False)]
)
def test_a_file_that_is_opened_for_updating_is_an_input(tmp_path, mode, is_input):
    (file := tmp_path / "data.bin").write_bytes(b"1")
    sources.start_recording()
    try:
        file.open(mode).close()
    finally:
        record = sources.stop_recording()
    assert (str(file) in record.read - record.written) == is_input


@pytest.mark.parametrize(("program", "is_python"), [("python3.99", True), ("python3-tool", False)])
def test_a_tool_that_is_named_after_python_is_not_python(program, is_python):
    sources.start_recording()
    with contextlib.suppress(OSError):
        subprocess.run([program])
    assert sources.stop_recording().has_started_python == is_python


@pytest.mark.parametrize(
    ("command", "is_python"),
    [
        (["ls", "src/python"], False),
        (["git", "log", "--grep", "use python"], False),
        (["/bin/sh", "-c", "grep -c python notes.txt"], False),
        (["/bin/sh", "-c", "echo 'python"], False),
        (["/my tools/bin/python3.12", "work.py"], True),
        (["taskset", "-c", "0", "python", "work.py"], True),
        (["/bin/sh", "-c", "cd src&&N=1 python work.py"], True),
        (["/bin/sh", "-c", "cd src\npython work.py"], True),
        (["env", "N=1", "bash", "-lc", "python work.py"], True),
        # On Windows, the event has the whole command line.
        (r'"C:\my tools\python.exe" work.py', True),
        (r'C:\Windows\cmd.exe /c "python work.py"', True),
        (r"findstr python notes.txt", False),
    ],
)
def test_python_counts_as_a_program_but_not_as_an_argument(command, is_python):
    sources.start_recording()
    sys.audit("subprocess.Popen", None, command, None, None)
    assert sources.stop_recording().has_started_python == is_python
