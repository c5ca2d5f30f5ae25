"""Where numba keeps the compiled loops, tried on a copy of the package."""

import os
import shutil
import subprocess
import sys

import pytest

WHERE = """
from benchlib.binary import loops
import numpy
loops._address(numpy.ones(1))
print(loops._address.stats.cache_path, sum(loops._address.stats.cache_hits.values()))"""


@pytest.fixture
def package(root, tmp_path):
    skipped = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(root / "benchlib", tmp_path / "benchlib", ignore=skipped)


def folder_and_hits(package, **variables):
    environ = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    options = {"cwd": package.parent, "env": environ | variables, "text": True}
    return subprocess.check_output([sys.executable, "-c", WHERE], **options).rsplit(maxsplit=1)


@pytest.mark.slow
def test_a_change_of_the_tiles_alone_compiles_the_loops_again(package):
    assert [folder_and_hits(package)[1] for _ in range(2)] == ["0", "1"]
    with (package / "binary/tiles.py").open("a") as tiles:
        tiles.write("# changed\n")
    assert folder_and_hits(package)[1] == "0"


def test_it_works_where_neither_the_package_nor_the_home_can_be_written(package):
    (blocked := package / "binary/__pycache__").touch()  # a file stops root too
    folder, _ = folder_and_hits(package, HOME=str(blocked / "home"))
    assert "benchlib-numba-" in folder and not os.path.exists(folder)  # noqa: PTH110
