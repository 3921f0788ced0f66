"""A comparison as text for a terminal, and as Markdown for a pull request."""

import re

from mpt.gate.findings import FAILING, Comparison, Finding, Outcome
from mpt.reporting.tables import aligned

_ORDER = list(Outcome)
_COUNTED_AS = {Outcome.WORSE: "worse", Outcome.VANISHED: "vanished", Outcome.REPORTED: "only reported"}


def summary(comparison: Comparison) -> str:
    overall = "Failed" if comparison.count(*FAILING) else "Passed" if comparison.is_judged else "Undecided"
    counts = [f"{n} {_COUNTED_AS.get(each, each.value)}" for each in Outcome if (n := comparison.count(each))]
    return f"{overall}: {', '.join(counts) or 'no case is gated'}"


def _listed(comparison: Comparison) -> list[Finding]:
    """The findings to list, the worst first. Unchanged cases appear only in the summary's count."""
    changed = (each for each in comparison.findings if each.outcome is not Outcome.FINE or each.base != each.new)
    return sorted(changed, key=lambda each: _ORDER.index(each.outcome))


def _rows(comparison: Comparison) -> list[list[str]]:
    """The table with its header, or no rows at all if there is nothing to list."""
    findings = _listed(comparison)
    rows = [["case", "base", "new", "change", "verdict", "reference"]]
    for each in findings:
        change = "-" if each.change is None else f"{each.change:+.1%}"
        rows.append([each.name, each.base, each.new, change, each.outcome.value, each.against])
    width = 6 if any(each.against for each in findings) else 5
    return [row[:width] for row in rows] if findings else []


def _warnings(comparison: Comparison) -> list[str]:
    remedies = {
        "undecided cases do not fail; take more samples of them": (Outcome.TOO_FEW, Outcome.UNCLEAR),
        "a case with a median of 0 is undecided; time more work in each sample": (Outcome.ZERO,),
    }
    return comparison.warnings + [remedy for remedy, outcomes in remedies.items() if comparison.count(*outcomes)]


def terminal(comparison: Comparison) -> str:
    table = aligned(_rows(comparison), left=(0, 4, 5))
    warnings = "\n".join(f"Warning: {warning}" for warning in _warnings(comparison))
    return "\n\n".join(filter(None, [comparison.rule, table, warnings, summary(comparison)]))


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_|<>\[\]~$&@])", r"\\\1", " ".join(text.split()))


def markdown(comparison: Comparison) -> str:
    rows = [[_escaped(cell) for cell in row] for row in _rows(comparison)]
    if rows:
        rows.insert(1, ["---", "--:", "--:", "--:", "---", "---"][: len(rows[0])])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    warnings = [f"> **Warning:** {_escaped(warning)}" for warning in _warnings(comparison)]
    return "\n\n".join(filter(None, [f"### mpt gate. {summary(comparison)}", *warnings, table, comparison.rule])) + "\n"
