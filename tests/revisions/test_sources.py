"""The files and programs that a process is seen to use."""

import contextlib
import subprocess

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
