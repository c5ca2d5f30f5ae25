"""Reads the caller's repository. Nothing here writes to its tree, its index or its worktrees."""

import contextlib
import os
import subprocess
from pathlib import Path

from benchlib.errors import InputError

# A run's commit is only a note, and must not hold up the run in a huge repository.
_NOTE_TIMEOUT_S = 5
_SUBMODULE_MODE = "160000"
# These would write beside the real index, or leave files out.
_PLAIN_INDEX = ("core.splitIndex=false", "core.sparseCheckout=false", "core.fsmonitor=false")


def _git(
    folder: Path, *arguments: str, index: Path | None = None, timeout: float | None = None
) -> str:
    options = [word for setting in _PLAIN_INDEX for word in ("-c", setting)] if index else []
    # In a git hook, these variables would lead a submodule's commands to the outer repository.
    variables = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")}
    done = subprocess.run(
        ["git", "--no-optional-locks", *options, *arguments],
        cwd=folder,
        env=variables | ({"GIT_INDEX_FILE": str(index)} if index else {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=timeout,
        check=True,
    )
    return os.fsdecode(done.stdout).strip("\n")


def _cause(error: subprocess.CalledProcessError) -> str:
    return os.fsdecode(error.stderr).strip().partition("\n")[0].removeprefix("fatal: ")


def working_commit() -> str | None:
    """Such as "1a2b3c4d5e6f-dirty". `git describe --dirty` would rewrite the index."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        commit = _git(Path.cwd(), "rev-parse", "--short=12", "HEAD", timeout=_NOTE_TIMEOUT_S)
        changes = _git(Path.cwd(), "status", "--porcelain", "-uno", timeout=_NOTE_TIMEOUT_S)
        return f"{commit}-dirty" if changes else commit
    return None


def find_repository(folder: Path) -> Path:
    try:
        return Path(_git(folder, "rev-parse", "--show-toplevel")).resolve()
    except FileNotFoundError:
        raise InputError("Comparing revisions needs git, which is not installed.") from None
    except subprocess.CalledProcessError as error:
        raise InputError(
            f"Comparing revisions needs a git repository around {folder}: {_cause(error)}"
        ) from None


def resolve(repository: Path, revision: str) -> str:
    """The full hash of the commit that a revision names."""
    if commit := _find_commit(repository, revision):
        return commit
    problem = f"The repository has no revision {revision!r}."
    if _find_commit(repository, f"origin/{revision}"):
        raise InputError(f"{problem} Did you mean 'origin/{revision}'?")
    if _git(repository, "rev-parse", "--is-shallow-repository") == "true":
        raise InputError(
            f"{problem} It is a shallow clone, as CI systems make by default. Fetch that revision, "
            "or clone in full, as with `fetch-depth: 0`."
        )
    raise InputError(problem)


def _find_commit(repository: Path, revision: str) -> str | None:
    with contextlib.suppress(subprocess.CalledProcessError):
        # In two steps, because a revision such as ":/fix" would swallow the suffix.
        found = _git(repository, "rev-parse", "--verify", "--quiet", "--end-of-options", revision)
        if not found.startswith("^"):
            return _git(repository, "rev-parse", "--verify", "--quiet", f"{found}^{{commit}}")
    return None


def export(repository: Path, commit: str, folder: Path) -> None:
    """Writes a commit's files into a folder, with those of the submodules that are cloned.

    It goes through an index of its own. `git archive` would leave out what is marked export-ignore.
    """
    index = folder.with_name(f"{folder.name}.index")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _git(repository, "read-tree", commit, index=index)
        _git(repository, "checkout-index", "--all", f"--prefix={folder}{os.sep}", index=index)
        entries = _git(repository, "ls-files", "--stage", "-z", index=index).split("\0")
        index.unlink(missing_ok=True)
    except subprocess.CalledProcessError as error:
        raise InputError(f"Can't copy {commit[:12]} of {repository}: {_cause(error)}") from None
    except OSError as error:
        raise InputError(f"Can't write to {folder}: {error.strerror}. Set TMPDIR.") from None
    for entry in entries:
        details, _, path = entry.partition("\t")
        if details.startswith(_SUBMODULE_MODE) and (repository / path / ".git").exists():
            export(repository / path, details.split()[1], folder / path)
