"""Writes a commit's files into a folder, with those of its submodules."""

import contextlib
import os
import subprocess
from pathlib import Path

from benchlib.errors import InputError
from benchlib.revisions import git

_SUBMODULE_MODE = "160000"
_LINK_MODE = "120000"
# Turn off features that would write files beside the real index, or leave files out of the copy.
_PLAIN_INDEX = ("core.splitIndex=false", "core.sparseCheckout=false", "core.fsmonitor=false")
_WITHOUT_LFS = ("filter.lfs.smudge=", "filter.lfs.process=", "filter.lfs.required=false")

Missing = dict[str, str]  # the reason for each path that is not in the copy


def export(repository: Path, commit: str, folder: Path) -> Missing:
    """Write the commit's files into `folder`, and return the paths that could not be written."""
    try:
        git_dir = repository / git.run(repository, "rev-parse", "--git-common-dir")
        return _Export(git_dir, repository, commit, folder).write()
    except subprocess.CalledProcessError as error:
        raise InputError(f"Can't copy {commit[:12]} of {repository}: {git.cause(error)}") from None
    except OSError as error:
        raise InputError(
            f"Can't write to {folder}: {error.strerror}. Set TMPDIR to another folder."
        ) from None


class _Export:
    """Checks out a commit through a temporary git index.

    `git archive` is not used, because it leaves out the files that are marked export-ignore.
    """

    def __init__(self, git_dir: Path, working_tree: Path, commit: str, folder: Path) -> None:
        self._git_dir = git_dir
        self._working_tree = working_tree
        self._commit = commit
        self._folder = folder
        self._index = folder.with_name(f"{folder.name}.index")

    def write(self) -> Missing:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._git("read-tree", self._commit)
        self._git("checkout-index", "--all", settings=_WITHOUT_LFS)
        missing = self._write_large_files()
        for entry in self._git("ls-files", "--stage", "-z").split("\0"):
            details, _, path = entry.partition("\t")
            if details.startswith(_SUBMODULE_MODE):
                missing |= self._write_submodule(path, details.split()[1])
            elif details.startswith(_LINK_MODE):
                self._redirect_link(path)
        self._index.unlink(missing_ok=True)
        return missing

    def _git(self, *arguments: str, settings: tuple[str, ...] = ()) -> str:
        options = [word for setting in (*_PLAIN_INDEX, *settings) for word in ("-c", setting)]
        folders = [f"--git-dir={self._git_dir}", f"--work-tree={self._folder}"]
        return git.run(self._folder, *folders, *options, *arguments, index=self._index)

    def _write_large_files(self) -> Missing:
        """Write the Git LFS files.

        Link those that the working tree has unchanged, and fetch the rest.
        """
        paths = set(self._git("ls-files", "-z", ":(attr:filter=lfs)").split("\0")) - {""}
        changed = paths  # unless git can show otherwise
        missing: Missing = {}
        if paths and (self._working_tree / ".git").exists():
            with contextlib.suppress(subprocess.CalledProcessError):
                listed = git.run(
                    self._working_tree, "diff-index", "--name-only", "-z", self._commit
                )
                changed = set(listed.split("\0"))
        for path in paths:
            (self._folder / path).unlink()
            if path not in changed:
                with contextlib.suppress(OSError):  # Windows may forbid links
                    (self._folder / path).symlink_to(self._working_tree / path)
                    continue
            try:
                self._git("checkout-index", "--", path)
            except subprocess.CalledProcessError as error:
                missing[path] = f"Git LFS can't fetch it: {git.cause(error)}"
        return missing

    def _write_submodule(self, path: str, commit: str) -> Missing:
        """Write a submodule's files.

        A submodule that has moved, or that only the main worktree has cloned, is still found in the
        git directory.
        """
        working_tree = self._working_tree / path
        git_dirs: list[Path] = []
        with contextlib.suppress(subprocess.CalledProcessError):
            listed = self._git("config", "-z", "--file=.gitmodules", "--get-regexp", r"\.path$")
            for entry in listed.split("\0"):
                key, _, submodule_path = entry.partition("\n")
                if submodule_path == path:
                    name = key[len("submodule.") : -len(".path")]
                    git_dirs.append(self._git_dir / "modules" / name)
        if (working_tree / ".git").exists():
            git_dirs.append(Path(git.run(working_tree, "rev-parse", "--absolute-git-dir")))
        for git_dir in git_dirs:
            with contextlib.suppress(subprocess.CalledProcessError):
                inner = _Export(git_dir, working_tree, commit, self._folder / path).write()
                return {f"{path}/{name}": why for name, why in inner.items()}
        return {
            path: f"this submodule's commit {commit[:12]} is not available locally. "
            "Run `git submodule update --init` in that revision, or fetch it."
        }

    def _redirect_link(self, path: str) -> None:
        """Point a link that leads outside the commit to the target it has in the working tree."""
        if (link := self._folder / path).is_symlink():
            target = link.readlink()
            is_inside = Path(os.path.normpath(link.parent / target)).is_relative_to(self._folder)
            if not (is_inside and link.exists()):
                link.unlink()
                link.symlink_to(os.path.normpath((self._working_tree / path).parent / target))
