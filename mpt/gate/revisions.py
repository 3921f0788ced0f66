"""Copies a revision out of a git repository, and changes neither its files, its index nor its references."""

import os
import shutil
import subprocess
from pathlib import Path

from mpt.reporting.errors import UsageError

_SUBMODULE_MODE = "160000"


def _git(directory: Path, *words: str, failure: str, **variables: str) -> str:
    try:
        done = subprocess.run(["git", *words], cwd=directory, env=os.environ | variables, capture_output=True)
    except OSError as error:
        raise UsageError(f"--against needs git, which cannot be run: {error.strerror}") from error
    if done.returncode:
        raise UsageError(f"{failure}\n  {done.stderr.decode(errors='replace')}".strip())
    return os.fsdecode(done.stdout).removesuffix("\n")


def working_tree(directory: Path) -> Path:
    return Path(_git(directory, "rev-parse", "--show-toplevel", failure="--against needs a git repository")).resolve()


def ignored(tree: Path) -> list[str]:
    """The relative paths that git ignores. A folder that is ignored as a whole is one path, ending in a slash."""
    words = "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
    return _git(tree, *words, failure="cannot list the ignored files").split("\0")[:-1]


def export(tree: Path, revision: str, target: Path) -> None:
    """All tracked files, with those of the submodules that are checked out.

    It goes through an index of its own, because `git archive` omits what is marked export-ignore, as benchmarks are.
    """
    unknown = f"{tree} has no revision {revision}; in a shallow clone, fetch it first"
    commit = _git(tree, "rev-parse", "--verify", "-q", "--end-of-options", f"{revision}^{{commit}}", failure=unknown)
    target.mkdir(exist_ok=True)
    index = target / ".mpt-gate-index"
    options = {"failure": f"cannot export {revision}", "GIT_INDEX_FILE": str(index)}
    _git(tree, "-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false", "read-tree", commit, **options)
    _git(tree, "checkout-index", "--all", f"--prefix={target}/", **options)
    entries = _git(tree, "ls-files", "-z", "--stage", **options).split("\0")[:-1]
    index.unlink()
    for entry in entries:
        mode, pinned, _, path = entry.split(maxsplit=3)
        if mode == _SUBMODULE_MODE and (tree / path / ".git").exists():
            export(tree / path, pinned, target / path)


def copy_generated_modules(tree: Path, target: Path) -> None:
    """Ignored Python files, such as the `_version.py` that an install writes, without which a package may not load."""
    for path in ignored(tree):
        if path.endswith(".py") and (target / path).parent.is_dir() and not (target / path).exists():
            shutil.copyfile(tree / path, target / path)


def unbuilt_extensions(tree: Path, target: Path) -> list[str]:
    """The extension modules that were built in the working tree, and are missing from the export."""
    built = (path for path in ignored(tree) if path.endswith(".so"))
    return [path for path in built if (target / path).parent.is_dir() and not (target / path).exists()]
