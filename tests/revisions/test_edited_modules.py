import importlib
import os
import sys
import time
import warnings

import pytest

SOURCE = "SCALE = 1\n\n\ndef work():\n    return 2 * SCALE\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "writes_bytecode"),
    [("2 *", "30 *", False), ("2 *", "30 *", True), ("= 1", "= 50", True), ("def", "df", False)],
)
@pytest.mark.parametrize("was_measured", [False, True])
def test_an_edit_after_the_import_gets_a_warning_until_the_reload(
    measure, repository, monkeypatch, old, new, writes_bytecode, was_measured
):
    def save(text):
        (path := repository / "mine.py").write_text(text)
        os.utime(path, (time.time() + 5,) * 2)

    def warnings_of_a_run():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            stored = measure(lambda: mine.work).table().warnings[0]
        is_warned = any("module mine has changed" in str(each.message) for each in caught)
        assert is_warned == ("module mine has changed" in stored)
        return is_warned

    monkeypatch.setattr(sys, "dont_write_bytecode", not writes_bytecode)
    save(SOURCE)
    mine = importlib.import_module("mine")
    if was_measured:
        save(SOURCE)
        assert not warnings_of_a_run()
    save(SOURCE.replace(old, new))
    assert warnings_of_a_run()
    save(f"{SOURCE}OTHER = 3\n")
    importlib.reload(mine)
    assert not warnings_of_a_run()
