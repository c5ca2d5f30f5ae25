"""Tells whether a subprocess's command line starts Python."""

import os
import re
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

_SHELLS = ("sh", "bash", "dash", "zsh", "cmd", "powershell", "pwsh")
# These programs and shell keywords run a command that is among their arguments.
_LAUNCHERS = (
    *("env", "exec", "time", "timeout", "nice", "nohup", "stdbuf", "sudo", "xargs", "if", "then"),
    *("else", "do", "taskset", "numactl", "chrt", "perf", "nsys", "ncu", "srun", "mpirun"),
    *("mpiexec", "uv", "poetry", "pipenv", "pdm", "hatch", "pixi", "conda", "mamba", "micromamba"),
)
_WORD = re.compile(r"""'[^']*'|"[^"]*"|\S+""")  # unlike `shlex`, it keeps backslashes
_COMMAND_SEPARATOR = re.compile(r"[;&|()`\n]")


def starts_python(command: str | Sequence[Any]) -> bool:
    """Return whether the command runs Python directly, or through a shell or a launcher."""
    if isinstance(command, str):
        words = [word.strip("\"'") for word in _WORD.findall(command)]
    else:
        words = [os.fsdecode(word) for word in command]
    follows_launcher = False
    for index, word in enumerate(words):
        if re.match(r"\w+=", word):  # a variable, as in `N=1 python work.py`
            continue
        # A Windows path accepts both kinds of slash.
        name = PureWindowsPath(word).name.lower().removesuffix(".exe")
        if re.fullmatch(r"python[\d.]*", name):
            return True
        if name in _SHELLS:
            scripts = words[index + 1 :]
            commands = (part for script in scripts for part in _COMMAND_SEPARATOR.split(script))
            return any(map(starts_python, commands))
        follows_launcher = follows_launcher or name in _LAUNCHERS
        if not follows_launcher:
            return False  # the remaining words are only this program's arguments
    return False
