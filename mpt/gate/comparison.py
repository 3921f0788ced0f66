"""Compares two results by the rules of their kind."""

import dataclasses
import fnmatch
from collections.abc import Sequence
from pathlib import Path

from mpt.gate import audits, files, timings
from mpt.gate.audit_json import Audit
from mpt.gate.findings import Comparison, Outcome
from mpt.gate.runs import Run
from mpt.reporting.errors import UsageError


def compare(base_path: Path, new_path: Path, threshold: float | None = None) -> Comparison:
    (base_kind, base), (new_kind, new) = files.read(base_path), files.read(new_path)
    if base_kind != new_kind:
        raise UsageError(f"{base_path} is {base_kind} JSON and {new_path} is {new_kind} JSON; give two of one kind")
    return of_contents(base, new, threshold)


def of_contents(base: Run | Audit, new: Run | Audit, threshold: float | None = None) -> Comparison:
    """Compares two benchmark runs, or two audits."""
    if isinstance(base, Audit) and isinstance(new, Audit):
        return audits.compare(base, new, threshold or 0.0)
    assert isinstance(base, Run)
    assert isinstance(new, Run)
    return timings.compare(base, new, timings.DEFAULT_THRESHOLD if threshold is None else threshold)


def allow_missing(comparison: Comparison, patterns: Sequence[str]) -> Comparison:
    """Accepts the vanished cases that a pattern matches. Brackets are literal, because tests' names hold them."""
    vanished = [each.name for each in comparison.findings if each.outcome is Outcome.VANISHED]
    matches = {pattern: fnmatch.filter(vanished, pattern.replace("[", "[[]")) for pattern in patterns}
    allowed = {name for names in matches.values() for name in names}
    findings = [
        dataclasses.replace(each, outcome=Outcome.REMOVED)
        if each.outcome is Outcome.VANISHED and each.name in allowed
        else each
        for each in comparison.findings
    ]
    unused = [f"--allow-missing {pattern} matches no vanished case" for pattern in patterns if not matches[pattern]]
    return dataclasses.replace(comparison, findings=findings, warnings=comparison.warnings + unused)
