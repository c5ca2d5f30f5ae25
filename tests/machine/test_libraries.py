"""Optional libraries, and telling the user's code from installed code."""

import pytest

from benchlib.errors import InputError, NoTime
from benchlib.machine.libraries import require


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import absent_dependency", "No module named 'absent_dependency'"),
        ("raise ImportError('tokenizers is too old')", "tokenizers is too old"),
    ],
)
def test_a_broken_package_is_not_called_missing(tmp_path, monkeypatch, code, cause):
    (tmp_path / "broken_package.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=f"installed but can't be imported: {cause}$"):
        require("broken_package")


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_a_notebook_shows_the_users_line_and_not_a_librarys(folder):
    traceback = (
        "Traceback (most recent call last):\n"
        '  File "<string>", line 1, in without_source\n'
        '  File "/tmp/cell.py", line 2, in f\n'
        "    return layer(x)\n"
        f'  File "/usr/lib/python3/{folder}/torch/nn/modules/linear.py", line 134, in forward\n'
        "    return F.linear(input, self.weight, self.bias)\n"
        "RuntimeError: wrong shape"
    )
    shown = NoTime("It failed.", traceback)._render_traceback_()
    assert shown == ["It failed.", "    in: return layer(x)"]
