"""Runs one command in an export of a revision and in the working tree, and compares what the two write."""

import dataclasses
import json
import os
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from mpt.gate import comparison, files, revisions, turns
from mpt.gate.audit_json import Audit
from mpt.gate.findings import Comparison
from mpt.gate.runs import Run, pooled
from mpt.reporting.errors import UsageError

PLACEHOLDER = "{json}"
# Speed varies between processes with their memory layout. With three runs, the median survives one outlier.
DEFAULT_RUNS = 3
_HOOKS = Path(__file__).with_name("hooks")
_OUTPUT = "results.json"


def compare(
    revision: str, words: Sequence[str], directory: Path, runs: int = DEFAULT_RUNS, threshold: float | None = None
) -> Comparison:
    """`words` are the command, and `directory` is where it runs in the working tree."""
    if not any(PLACEHOLDER in word for word in words):
        raise UsageError(f"the command must hold {PLACEHOLDER} for the file to write, as in: python bench.py {{json}}")
    if os.name != "posix":
        raise UsageError("--against needs Linux or macOS; here, record two files and give those")
    directory = directory.resolve()
    tree = revisions.working_tree(directory)
    with tempfile.TemporaryDirectory(prefix="mpt-gate-") as name:
        scratch = Path(name).resolve()
        export = scratch / "revision"
        revisions.export(tree, revision, export)
        revisions.copy_generated_modules(tree, export)
        base_directory = export / directory.relative_to(tree)
        base_directory.mkdir(parents=True, exist_ok=True)
        base_words, warnings = _in_export(words, directory, tree, export)
        sides = [
            _command(f"in {revision}", base_words, base_directory, export, tree, scratch / "base"),
            _command("in the working tree", words, directory, tree, tree, scratch / "new"),
        ]
        base, new = _measure(sides, runs)
        logs = [side.scratch / "libraries" for side in sides]
        if not all(log.exists() for log in logs):
            warnings.append("the command ignores PYTHONPATH, so the sides took no turns and may import the same code")
        _check_extensions(revision, tree, export, logs)
    result = comparison.of_contents(base, new, threshold)
    return dataclasses.replace(result, warnings=warnings + result.warnings)


def _check_extensions(revision: str, tree: Path, export: Path, logs: Sequence[Path]) -> None:
    """Refuses a library that the revision lacks, unless the hooks' logs show that the command never loaded it."""
    is_known = all(log.exists() for log in logs)
    loaded = {os.fsdecode(line) for log in logs if is_known for line in log.read_bytes().splitlines()}
    for path in revisions.unbuilt_extensions(tree, export):
        if not is_known or os.path.realpath(tree / path) in loaded:
            use = "loads it" if is_known else "ignores PYTHONPATH and may load it unseen"
            raise UsageError(
                f"{path} is built in the working tree but not in {revision}, and the command {use}, so the sides may "
                "have run unlike code; make the command build it, or delete it"
            )


def _in_export(words: Sequence[str], directory: Path, tree: Path, export: Path) -> tuple[list[str], list[str]]:
    """The command with each path leading to the revision's file if there is one, and warnings for the others."""
    moved, warnings = list(words), []
    for index, word in enumerate(words):
        flag, equals, value = word.rpartition("=") if word.startswith("-") else ("", "", word)
        # Only the folders' links are resolved: a virtual environment's python is a link that must stay one.
        path = Path(os.path.realpath((directory / value).parent), (directory / value).name)
        # A bare word is not taken for a folder or a program: it may be a subcommand, or on the PATH.
        if not ("/" in value or ("." in value and index and os.path.isfile(path))) or not os.path.exists(path):
            continue
        exported = export / path.relative_to(tree) if path.is_relative_to(tree) else None
        if exported and exported.exists():
            moved[index] = flag + equals + (str(exported) if os.path.isabs(value) else value)
            continue
        moved[index] = flag + equals + str(path)
        if exported and not (path.parent.parent / "pyvenv.cfg").exists():
            warnings.append(f"{value} is not in the revision, so both sides used the working tree's")
    return moved, warnings


def _command(title: str, words: Sequence[str], directory: Path, code: Path, tree: Path, scratch: Path) -> turns.Command:
    """The command for one side, whose source tree is `code`."""
    scratch.mkdir()
    folders = [path for path in revisions.ignored(tree) if path.endswith("/")]
    trees = {"working_tree": str(tree), "tree": str(code), "ignored_folders": folders}
    (scratch / "trees.json").write_text(json.dumps(trees), encoding="utf-8")

    def before(variable: str, separator: str, *values: object) -> dict[str, str]:
        return {variable: separator.join(map(str, filter(None, [*values, os.environ.get(variable)])))}

    environment = {
        **os.environ,
        **before("PYTHONPATH", os.pathsep, _HOOKS),
        **before("PYTEST_ADDOPTS", " ", "-o", shlex.quote(f"cache_dir={scratch}/pytest")),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PWD": str(directory),
        "MPT_GATE_SIDE": str(scratch),
    }
    words = [word.replace(PLACEHOLDER, str(scratch / _OUTPUT)) for word in words]
    return turns.Command(title, words, directory, environment, scratch)


def _measure(sides: Sequence[turns.Command], runs: int) -> Sequence[Run | Audit]:
    """Each side's pooled samples. An audit is exact, so it runs once."""
    timed: list[list[Run]] = [[] for _ in sides]
    for _ in tqdm(range(runs), "both sides", unit="run", leave=False, disable=None):
        turns.run(sides)
        kinds, contents = zip(*map(_collect, sides), strict=True)
        if len(set(kinds)) > 1:
            wrote = " and ".join(f"{kind} JSON {side.title}" for kind, side in zip(kinds, sides, strict=True))
            raise UsageError(f"the command wrote {wrote}; it must write one kind")
        if isinstance(contents[0], Audit):
            return contents
        for earlier, content in zip(timed, contents, strict=True):
            earlier.append(content)
    return [pooled(each) for each in timed]


def _collect(side: turns.Command) -> tuple[str, Run | Audit]:
    output = side.scratch / _OUTPUT
    if not output.exists():
        raise UsageError(f"the command wrote no file {side.title}; it must write its results to {PLACEHOLDER}")
    try:
        return files.read(output)
    except UsageError as error:
        raise UsageError(str(error).replace(str(output), f"{PLACEHOLDER} {side.title}")) from error
    finally:
        output.unlink()
