"""Compares the work as a whole in two audits: launches, bytes, atomics and waits, for the script or for each test."""

from collections.abc import Iterator, Mapping

from mpt.gate.audit_json import WorkRecord
from mpt.gate.findings import Finding, Outcome

_FEW_BYTES = 0.01  # This much growth always passes, for a new scalar or a few more partial sums.


def compare(
    base: Mapping[str, WorkRecord], new: Mapping[str, WorkRecord], threshold: float, warnings: list[str]
) -> Iterator[Finding]:
    yield from (Finding(name, Outcome.NEW) for name in new if name not in base)
    for name, before in base.items():
        if (after := new.get(name)) is None:
            yield Finding(name, Outcome.VANISHED, kind="vanished")
        elif after.stop and not before.stop:
            yield Finding(f"{name}: the work after {after.stop}", Outcome.VANISHED)
        elif before.stop != after.stop:
            warnings.append(f"{name}: its work is not compared, because the base stopped early at {before.stop}")
        else:
            yield (atomics := _atomics(name, before.atomics, after.atomics))
            for kind, allowed in (("launches", 0.0), ("bytes", max(threshold, _FEW_BYTES)), ("waits", 0.0)):
                is_excused = atomics.outcome is Outcome.BETTER and kind != "waits"  # partial sums, and their total
                yield _total(name, kind, before.parts[kind], after.parts[kind], allowed, is_excused)


def _total(
    name: str, kind: str, before: Mapping[str, float], after: Mapping[str, float], allowed: float, is_excused: bool
) -> Finding:
    old, now = sum(before.values()), sum(after.values())
    label, outcome = f"{name}: {kind}", Outcome.BETTER if now < old else Outcome.FINE
    if now > old * (1 + allowed):
        label += f", most of all in {max(after, key=lambda part: after[part] - before.get(part, 0))}"
        outcome = Outcome.EXCUSED if is_excused else Outcome.WORSE
    return _finding(label, outcome, old, now, kind)


def _atomics(name: str, before: Mapping[str, float], after: Mapping[str, float]) -> Finding:
    """Another block size changes the calls or the elements, and not both. Nor is it a change if fewer programs make
    the same calls in a loop, or more programs take that loop's place."""
    calls, elements, in_loops = ((after[key] > before[key]) - (after[key] < before[key]) for key in before)
    if in_loops and in_loops * calls >= 0 and (calls != elements or not calls):
        key, label, change = "in_loops", "atomics in loops", in_loops
    else:
        key, label, change = "calls", "atomics", calls if calls == elements and in_loops * calls >= 0 else 0
    outcome = Outcome.WORSE if change > 0 else Outcome.BETTER if change < 0 else Outcome.FINE
    return _finding(f"{name}: {label}", outcome, before[key], after[key], "atomics")


def _finding(label: str, outcome: Outcome, old: float, now: float, kind: str) -> Finding:
    return Finding(label, outcome, f"{old:,.0f}", f"{now:,.0f}", now / old - 1 if old else None, kind=kind)
