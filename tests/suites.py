"""Runs pytest on a scratch suite."""

import os
import subprocess
import sys


def run_pytest(*arguments, plugins=("benchlib",), **variables):
    """Loads only these plug-ins, which also saves time."""
    options = [word for name in plugins for word in ("-p", name)]
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"} | variables
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *options, *map(str, arguments)],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
