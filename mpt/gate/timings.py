"""Compares two benchmark runs."""

from mpt.gate import evidence
from mpt.gate.evidence import Evidence
from mpt.gate.findings import JUDGED, Comparison, Finding, Outcome, differences
from mpt.gate.runs import Case, Run

DEFAULT_THRESHOLD = 0.1
# Byte counts include Python's own small allocations, which vary from run to run.
_BYTES_SLACK = 2**16


def compare(base: Run, new: Run, threshold: float = DEFAULT_THRESHOLD) -> Comparison:
    other_device = differences(base.device, new.device)
    warnings = other_device + differences(base.software, new.software)
    references = {case.reference for case in base.cases.values() if case.gated}
    findings, timed = [], {}
    for name in {**base.cases, **new.cases}:
        before, after = base.cases.get(name), new.cases.get(name)
        if before and after:
            if not (before.gated or after.gated):
                continue
            if not before.is_time:
                findings.append(_memory(name, before, after, threshold))
                continue
            if not (before.sample.median and after.sample.median):
                findings.append(Finding(name, Outcome.ZERO, _show(before), _show(after)))
                continue
            timed[name] = _shared_reference(name, base, new)
            if not timed[name] and (wanted := after.reference or before.reference):
                cause = "has a median of 0" if wanted in base.cases and wanted in new.cases else "is not in both files"
                warnings.append(f"{name} is compared by its time alone: its reference {wanted} {cause}")
        elif before and (before.gated or name in references):
            findings.append(Finding(name, Outcome.VANISHED, base=_show(before)))
        elif before:
            warnings.append(f"{name}, which is not gated, is no longer measured")
        elif after and after.gated:
            findings.append(Finding(name, Outcome.NEW, new=_show(after)))

    weighed = {name: _weigh(name, reference, base, new, threshold) for name, reference in timed.items()}
    comparable = {name: each for name, each in weighed.items() if timed[name] or not other_device}
    outcomes = _judge(comparable, threshold)
    for name, each in weighed.items():
        times = _show(base.cases[name]), _show(new.cases[name])
        outcome = outcomes.get(name, Outcome.OTHER_DEVICE)
        findings.append(Finding(name, outcome, *times, each.ratio - 1, timed[name] or ""))
    rule = f"A case fails if its samples show it to be more than {threshold * 100:g}% worse."
    if any(timed.values()):
        rule += " Where a reference is named, the change is that of the ratio to it."
    has_times = bool(timed) or any(each.outcome is Outcome.ZERO for each in findings)
    return Comparison(rule, findings, warnings, undecided=has_times and not set(outcomes.values()) & set(JUDGED))


def _shared_reference(name: str, base: Run, new: Run) -> str | None:
    named = new.cases[name].reference, base.cases[name].reference
    shared = (each for each in named if each and each in base.cases and each in new.cases)
    return next((each for each in shared if base.cases[each].sample.median and new.cases[each].sample.median), None)


def _weigh(name: str, reference: str | None, base: Run, new: Run, threshold: float) -> Evidence:
    before, after = base.cases[name].sample, new.cases[name].sample
    if reference is None:
        if before.values and after.values:
            return evidence.by_ranks(before.values, after.values, threshold)
        return evidence.by_quartiles([after], [before], threshold)
    base_ratios, new_ratios = _ratios(base, name, reference), _ratios(new, name, reference)
    if base_ratios and new_ratios:
        return evidence.by_ranks(base_ratios, new_ratios, threshold)
    above, below = [after, base.cases[reference].sample], [before, new.cases[reference].sample]
    return evidence.by_quartiles(above, below, threshold)


def _ratios(run: Run, name: str, reference: str) -> list[float]:
    """A case's time over its reference's in each round, which cancels slow spells. Empty if they do not pair up."""
    times, reference_times = run.cases[name].sample.values, run.cases[reference].sample.values
    if not run.in_rounds or len(times) != len(reference_times):
        return []
    return [time / yardstick for time, yardstick in zip(times, reference_times, strict=True) if yardstick]


def _judge(weighed: dict[str, Evidence], threshold: float) -> dict[str, Outcome]:
    """A case that could not fail even as the only slow one is undecided, unless it fails beside others."""
    tested = {name: each.p_slower for name, each in weighed.items() if each.least_p <= evidence.LEVEL}
    slower = evidence.supported(tested)

    def outcome(name: str, each: Evidence) -> Outcome:
        if name in slower:
            return Outcome.WORSE
        if each.least_p > evidence.LEVEL / max(len(tested), 1):
            return Outcome.TOO_FEW
        if each.ratio > 1 + threshold:
            return Outcome.UNCLEAR
        return Outcome.BETTER if each.ratio < 1 / (1 + threshold) else Outcome.FINE

    return {name: outcome(name, each) for name, each in weighed.items()}


def _memory(name: str, before: Case, after: Case, threshold: float) -> Finding:
    old, now = before.sample.median, after.sample.median
    outcome = Outcome.FINE
    if abs(now - old) > max(_BYTES_SLACK, threshold * old):
        outcome = Outcome.WORSE if now > old else Outcome.BETTER
    return Finding(name, outcome, _show(before), _show(after), now / old - 1 if old > 0 else None)


def _show(case: Case) -> str:
    times = (("s", 1.0), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9))
    sizes = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1.0))
    units, value = times if case.is_time else sizes, case.sample.median
    unit, size = next((each for each in units if value >= each[1]), units[-1])
    return f"{value / size:.4g} {unit}"
