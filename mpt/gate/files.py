"""Opens a file, finds out which tool wrote it, and names what is wrong with it."""

import json
from pathlib import Path
from typing import Any

from mpt.gate import audit_json, bench_json, pytest_json
from mpt.gate.audit_json import Audit
from mpt.gate.runs import Run
from mpt.reporting.errors import UsageError

_PARSERS: dict[str, Any] = {
    "mpt-bench": bench_json.parse,
    "mpt-audit": audit_json.parse,
    "pytest-benchmark": pytest_json.parse,
}
_NEWEST_VERSION = 1  # of both of mpt's formats
_EXPECTED = "give the file written by `mpt bench --json`, `mpt audit --json` or `pytest --benchmark-json`"


def read(path: Path) -> tuple[str, Run | Audit]:
    """The name of the file's format, and its content."""
    document = _load(path)
    kind = _kind(path, document)
    try:
        content = _PARSERS[kind](document)
    except KeyError as error:
        raise UsageError(f"{path} is a damaged {kind} file: the field {error} is missing") from error
    except (TypeError, AttributeError) as error:
        raise UsageError(f"{path} is a damaged {kind} file: a field has the wrong type ({error})") from error
    except (ValueError, OverflowError) as error:
        raise UsageError(f"{path} is a damaged {kind} file: {error}") from error
    if not (content.readings if isinstance(content, Audit) else content.cases):
        raise UsageError(f"{path} holds no results; see whether the run that wrote it measured anything")
    return kind, content


def _load(path: Path) -> Any:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    # UTF-8, -16 or -32, with or without a byte order mark. A stray byte of a legacy code page can only be in a name.
    text = data.decode(json.detect_encoding(data), errors="replace").strip()
    if not text:
        raise UsageError(f"{path} is empty; see whether the run that should have written it finished")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if not text.startswith("{"):
            raise UsageError(f"{path} is not JSON (it begins with {text[:20]!r}); {_EXPECTED}") from error
        is_open = text.count("{") > text.count("}")
        cause = "is truncated" if is_open else "is not valid JSON"
        raise UsageError(f"{path} {cause} ({error}); write it again") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as JSON ({error}); {_EXPECTED}") from error


def _kind(path: Path, document: Any) -> str:
    if isinstance(document, dict):
        if "benchmarks" in document and "machine_info" in document:
            return "pytest-benchmark"
        kind, version = document.get("format"), document.get("version")
        if kind in ("mpt-bench", "mpt-audit"):
            if not isinstance(version, int | float) or version < 1:
                raise UsageError(f"{path} is a damaged {kind} file: {version!r} is no version number")
            if version > _NEWEST_VERSION:
                raise UsageError(f"{path} is in version {version!r} of {kind}, which needs a newer mpt")
            return kind
    raise UsageError(f"{path} is JSON of another kind; {_EXPECTED}")
