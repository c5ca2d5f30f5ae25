"""Reads the caller's repository. Nothing here writes to its tree, its index or its worktrees."""

import contextlib
import os
import subprocess
from pathlib import Path

from benchlib.errors import InputError

# A run's commit is recorded only for information, so a huge repository must not delay the run.
_COMMIT_TIMEOUT_S = 5


def run(
    folder: Path, *arguments: str, index: Path | None = None, timeout: float | None = None
) -> str:
    # In a git hook, these variables would lead a submodule's commands to the outer repository.
    variables = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")}
    done = subprocess.run(
        ["git", "--no-optional-locks", *arguments],
        cwd=folder,
        env=variables | ({"GIT_INDEX_FILE": str(index)} if index else {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=timeout,
        check=True,
    )
    return os.fsdecode(done.stdout).strip("\n")


def cause(error: subprocess.CalledProcessError) -> str:
    """Return git's whole error message, including any advice in it, as one line."""
    return " ".join(os.fsdecode(error.stderr).split()).removeprefix("fatal: ")


def is_ignored(file: Path) -> bool:
    """Return whether git ignores the file.

    git runs in the file's folder, which may be in a submodule.
    """
    with contextlib.suppress(subprocess.CalledProcessError):
        return bool(run(file.parent, "check-ignore", "--", file.name))
    return False


def working_commit() -> str | None:
    """Return the working tree's commit, such as "1a2b3c4d5e6f-dirty", or None if it is unknown.

    `git describe --dirty` is not used, because it rewrites the index.
    """
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        commit = run(Path.cwd(), "rev-parse", "--short=12", "HEAD", timeout=_COMMIT_TIMEOUT_S)
        changes = run(Path.cwd(), "status", "--porcelain", "-uno", timeout=_COMMIT_TIMEOUT_S)
        return f"{commit}-dirty" if changes else commit
    return None


def find_repository(folder: Path) -> Path:
    try:
        return Path(run(folder, "rev-parse", "--show-toplevel")).resolve()
    except FileNotFoundError:
        raise InputError("Comparing revisions needs git, which is not installed.") from None
    except subprocess.CalledProcessError as error:
        raise InputError(
            f"Comparing revisions needs a git repository around {folder}: {cause(error)}"
        ) from None


def resolve(repository: Path, revision: str) -> str:
    """Return the full hash of the commit that a revision names."""
    if commit := _find_commit(repository, revision):
        return commit
    problem = f"The repository has no revision {revision!r}."
    if _find_commit(repository, f"origin/{revision}"):
        raise InputError(f"{problem} Did you mean 'origin/{revision}'?")
    if run(repository, "rev-parse", "--is-shallow-repository") == "true":
        raise InputError(
            f"{problem} It is a shallow clone, as CI systems make by default. Fetch that revision, "
            "or clone in full, as with `fetch-depth: 0`."
        )
    raise InputError(problem)


def _find_commit(repository: Path, revision: str) -> str | None:
    with contextlib.suppress(subprocess.CalledProcessError):
        # This takes two steps, because in ":/fix^{commit}" the suffix would be part of the search.
        found = run(repository, "rev-parse", "--verify", "--quiet", "--end-of-options", revision)
        if not found.startswith("^"):  # "^main" excludes commits, and names none
            return run(repository, "rev-parse", "--verify", "--quiet", f"{found}^{{commit}}")
    return None
