"""Compares the work as a whole in two audits: launches, bytes, atomics and waits, for the script or for each test."""

from collections.abc import Iterator, Mapping

from mpt.gate.audit_json import WorkRecord
from mpt.gate.findings import Finding, Outcome

_FEW_BYTES = 0.01  # This much growth always passes, for a new scalar or a few more partial sums.
_MANY_ELEMENTS = 16  # times as many, in no more atomic calls. A lost reduction does that; a new block size does not.


def compare(
    base: Mapping[str, WorkRecord], new: Mapping[str, WorkRecord], threshold: float, warnings: list[str]
) -> Iterator[Finding]:
    yield from (Finding(name, Outcome.NEW) for name in new if name not in base)
    if unseen := [name for name, each in new.items() if each.stop or each.has_blind_spots]:
        more = f" and {len(unseen) - 1} more" if unseen[1:] else ""
        warnings.append(f"the audit may have missed work in {unseen[0]}{more}; its own report says where")
    for name, before in base.items():
        # If a test's file can no longer be imported, the stop is recorded under the file's name.
        if (after := new.get(name) or new.get(name.partition("::")[0])) is None:
            yield Finding(name, Outcome.VANISHED, kind="vanished")
        elif _stops_sooner(before, after):
            yield Finding(f"{name}: the work after {after.stop}{after.message}", Outcome.VANISHED)
        elif before.stop != after.stop:
            warnings.append(f"{name}: its work is not compared, because the base stopped early at {before.stop}")
        else:
            yield (atomics := _atomics(name, before.atomics, after.atomics))
            for kind, allowed in (("launches", 0.0), ("bytes", max(threshold, _FEW_BYTES)), ("waits", 0.0)):
                is_excused = atomics.outcome is Outcome.BETTER and kind != "waits"  # Partial sums need a further pass.
                yield _total(name, kind, before.parts[kind], after.parts[kind], allowed, is_excused)


def _stops_sooner(before: WorkRecord, after: WorkRecord) -> bool:
    """The base may have stopped too, often at its final comparison."""
    old, now = (sum(each.parts["launches"].values()) for each in (before, after))
    return after.stop not in ("", before.stop) and (not before.stop or now < old)


def _total(
    name: str, kind: str, before: Mapping[str, float], after: Mapping[str, float], allowed: float, is_excused: bool
) -> Finding:
    old, now = sum(before.values()), sum(after.values())
    label, outcome = f"{name}: {kind}", Outcome.BETTER if now < old else Outcome.FINE
    if now > old * (1 + allowed):
        label += f", most of all in {max(after, key=lambda part: after[part] - before.get(part, 0), default='')}"
        outcome = Outcome.EXCUSED if is_excused else Outcome.WORSE
    return _finding(label, outcome, old, now, kind)


def _atomics(name: str, before: Mapping[str, float], after: Mapping[str, float]) -> Finding:
    """Judges by which counts rose (+1) or fell (-1), since trip counts are not known."""
    calls, elements, in_loops = ((after[key] > before[key]) - (after[key] < before[key]) for key in before)
    if after["in_loops"] * before["calls"] == before["in_loops"] * after["calls"] and calls:
        in_loops = 0  # The share that is in loops is the same, so only the number of programs has changed.
    key, label = "calls", "atomics"
    if in_loops * calls < 0:  # A loop has replaced programs, or programs a loop.
        change = 0
    elif calls and calls == elements:  # A new block size changes one of the two, and not both.
        change = calls
    elif in_loops:
        key, label, change = "in_loops", "atomics in loops", in_loops
    elif after["elements"] >= _MANY_ELEMENTS * before["elements"] > 0:
        key, label, change = "elements", "elements of atomics", 1
    else:
        change = 0
    outcome = Outcome.WORSE if change > 0 else Outcome.BETTER if change < 0 else Outcome.FINE
    return _finding(f"{name}: {label}", outcome, before[key], after[key], "atomics")


def _finding(label: str, outcome: Outcome, old: float, now: float, kind: str) -> Finding:
    return Finding(label, outcome, f"{old:,.0f}", f"{now:,.0f}", now / old - 1 if old else None, kind=kind)
