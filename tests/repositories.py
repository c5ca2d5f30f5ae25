"""Scratch git repositories."""

import importlib
import subprocess
from pathlib import Path

SIDES = ["git:main", "current"]


def git(*arguments, cwd=None):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    command = ["git", *identity, "-c", "protocol.file.allow=always", *map(str, arguments)]
    return subprocess.check_output(command, cwd=cwd, text=True, stderr=subprocess.DEVNULL).strip()


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    importlib.invalidate_caches()


def commit(files):
    write(files)
    git("add", "-A")
    git("commit", "-qm", "a change")
