"""Compares two audits. Their readings are exact, so no statistics are needed."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any, TypeVar

from mpt.gate import work
from mpt.gate.audit_json import WIDTHS, AccessGroup, Audit, KernelRecord
from mpt.gate.findings import FAILING, Comparison, Finding, Outcome, differences

_Key = TypeVar("_Key")

# What `--fail-on` chooses from. The first six are hardly ever made worse on purpose.
CLEAR = ("spills", "width", "atomics", "launches", "bytes", "waits")
KINDS = (*CLEAR, "late-loads", "registers", "instructions", "shared", "occupancy")
_KIND_OF = {
    **dict.fromkeys((*WIDTHS, "bits", "bits_at_most"), "width"),
    "spill_bytes": "spills",
    "late_loads": "late-loads",
    "instructions_per_element": "instructions",
    "shared_bytes": "shared",
}
_LEAST_LIKENESS = 0.6  # of a renamed kernel to its old self

# The threshold applies to these alone.
_TOLERATED = ("registers", "instructions_per_element", "instructions", "shared_bytes", "occupancy")
_MORE_IS_BETTER = (*WIDTHS, "occupancy", "bits", "bits_at_most")
_LABELS = {
    "fp32_bits": "bits in an fp32 access",
    "half_bits": "bits in a 16-bit access",
    "misaligned_bits": "bits in a gradient load",
    "instructions_per_element": "instructions an element",
}


def compare(base: Audit, new: Audit, threshold: float = 0.0) -> Comparison:
    partners = {name: name for name in base.readings if name in new.readings and name not in base.script_kernels}
    renamed = _renamed(base.script_kernels, new.script_kernels)
    old_kernels = {
        name: dataclasses.replace(each, function=renamed.get(each.function, each.function))
        for name, each in base.script_kernels.items()
    }
    partners |= _pair(old_kernels, new.script_kernels, _kernel_likeness)
    added = [name for name in new.readings if name not in partners.values()]
    findings, warnings = [Finding(name, Outcome.NEW) for name in added], differences(base.compilers, new.compilers)
    warnings += [f"{now} is compared with {was}, which it seems to replace" for was, now in renamed.items()]
    pairs = [(name, partners.get(name)) for name in base.readings] + _moved(old_kernels, new.script_kernels, partners)
    for name, partner in pairs:
        if partner is None:
            is_dropped = name in old_kernels and _has_other_config(old_kernels[name], new.script_kernels.values())
            findings.append(Finding(name, Outcome.REMOVED if is_dropped else Outcome.VANISHED, kind="vanished"))
            continue
        for quantity, old in base.readings[name].items():
            findings.append(_reading(partner, quantity, old, new.readings[partner].get(quantity), threshold))
        if name in old_kernels:
            was, now = old_kernels[name], new.script_kernels[partner]
            findings += _widths(partner, was, now)
            warnings += [f"{partner}: {change}" for change in differences(was.variant, now.variant)]
    for name in added:
        if spilled := new.readings[name].get("spill_bytes"):
            findings.append(_reading(name, "spill_bytes", 0, spilled, threshold))
    known = {partners.get(name) for name in _cannot_run(base)}
    findings += [Finding(f"{name}: cannot run", Outcome.WORSE) for name in _cannot_run(new) if name not in known]
    if base.work and new.work:
        findings += work.compare(base.work, new.work, threshold, warnings)
    elif base.work or new.work:
        warnings.append("one audit has no record of the work, so launches, bytes, atomics and waits are not compared")
    is_disjoint = not (partners or set(base.work or ()) & set(new.work or ()))
    return Comparison(_rule(threshold, bool(old_kernels)), findings, warnings, is_disjoint, is_of_audits=True)


def failing_only_on(comparison: Comparison, kinds: Collection[str]) -> Comparison:
    """A finding without a kind still fails: a run that stopped early would otherwise pass for a cheaper one."""
    findings = [
        dataclasses.replace(each, outcome=Outcome.REPORTED)
        if each.outcome in FAILING and each.kind and each.kind not in kinds
        else each
        for each in comparison.findings
    ]
    rule = f"Failures: a change for the worse in {', '.join(kind for kind in KINDS if kind in kinds)}."
    return dataclasses.replace(comparison, rule=rule, findings=findings)


def _rule(threshold: float, is_script: bool) -> str:
    growth = f"growth beyond {threshold * 100:g}%" if threshold else "any growth"
    if is_script:
        return (
            f"Failures: more spills, atomics, launches, bytes or waits, a narrower access, {growth} in registers, "
            "shared memory or instructions, or such a loss of occupancy."
        )
    return f"Failures: more spills, late loads or launches, a narrower access, {growth} in registers or instructions."


def _renamed(base: Mapping[str, KernelRecord], new: Mapping[str, KernelRecord]) -> dict[str, str]:
    """The new name of each function that has gone, if one with much the same arguments and accesses has come."""
    before, after = ({each.function: each for each in side.values()} for side in (base, new))

    def words(kernel: KernelRecord) -> list[str]:
        return [*kernel.variant, *(word for each in kernel.accesses for word in each.statement.split())]

    def likeness(a: KernelRecord, b: KernelRecord) -> float | None:
        ratio = SequenceMatcher(None, words(a), words(b), autojunk=False).ratio()
        return ratio if ratio >= _LEAST_LIKENESS and a.function.split()[0] == b.function.split()[0] else None

    gone, come = (
        {name: ours[name] for name in ours if name not in theirs} for ours, theirs in ((before, after), (after, before))
    )
    return _pair(gone, come, likeness)


def _moved(
    base: Mapping[str, KernelRecord], new: Mapping[str, KernelRecord], partners: Mapping[str, str]
) -> list[tuple[str, str]]:
    """Pairs of compilations between which a test's launches have moved, as when one caller loses its alignment."""
    pairs = set[tuple[str, str]]()
    for test in {test for each in base.values() for test in each.launches}:
        now = {name: each.launches.get(test, 0) for name, each in new.items()}
        was = {partners.get(name): each.launches.get(test, 0) for name, each in base.items()}  # by the new names
        lost = {
            name: each for name, each in base.items() if each.launches.get(test, 0) > now.get(partners.get(name, ""), 0)
        }
        gained = {name: each for name, each in new.items() if now[name] > was.get(name, 0)}
        pairs.update(_pair(lost, gained, _kernel_likeness).items())
    return sorted(pairs)


def _cannot_run(audit: Audit) -> list[str]:
    """The kernels that do not fit on the GPU, unless their autotuner has a configuration that does."""
    fitting = {name: each for name, each in audit.script_kernels.items() if audit.readings[name]["occupancy"]}
    others = {name: each for name, each in audit.script_kernels.items() if name not in fitting}
    return [name for name, each in others.items() if not _has_other_config(each, fitting.values())]


def _has_other_config(old: KernelRecord, kernels: Collection[KernelRecord]) -> bool:
    """Whether one of `kernels` is another configuration of the same autotuner, for the same arguments."""
    differing = (
        {fact for fact, _ in old.variant.items() ^ each.variant.items()} - {*each.tuned, *old.tuned}
        for each in kernels
        if each.function == old.function and (each.tuned or old.tuned)
    )
    return not all(differing)


def _pair(
    base: Mapping[_Key, Any], new: Mapping[_Key, Any], likeness: Callable[[Any, Any], float | None]
) -> dict[_Key, _Key]:
    """Pairs the most alike first, and equals in their order. A likeness of `None` forbids a pair."""
    scored = [(score, a, b) for a in base for b in new if (score := likeness(base[a], new[b])) is not None]
    pairs, taken = {}, set()
    for _, a, b in sorted(scored, key=lambda each: -each[0]):
        if a not in pairs and b not in taken:
            pairs[a] = b
            taken.add(b)
    return pairs


def _kernel_likeness(a: KernelRecord, b: KernelRecord) -> float | None:
    """A kernel whose block size or arguments have changed is still compared with what it was."""
    return -len(a.variant.items() ^ b.variant.items()) if a.function == b.function else None


def _access_likeness(a: AccessGroup, b: AccessGroup) -> float | None:
    """An access whose statement was edited is still compared with what it was."""
    if a.kind != b.kind:
        return None
    if a.statement == b.statement:
        return 1 + (a.widths == b.widths)  # twin statements may have changed places
    return _text_likeness(a.statement, b.statement)


@functools.cache
def _text_likeness(a: str, b: str) -> float:
    return SequenceMatcher(None, a, b, autojunk=False).ratio()


def _widths(name: str, base: KernelRecord, new: KernelRecord) -> Iterator[Finding]:
    pairs = _pair(dict(enumerate(new.accesses)), dict(enumerate(base.accesses)), _access_likeness)
    for k, now in enumerate(new.accesses):
        label = f"{name}, {now.kind} at {now.place}"
        if k not in pairs:
            yield Finding(f"{label}: bits", Outcome.NEW, new=f"{min(now.widths):g}")
            continue
        old = base.accesses[pairs[k]].widths
        yield _reading(label, "bits", min(old), min(now.widths), 0)
        if len(old) > 1:  # a scalar that the statement also loads would hide the narrowing of its vector
            yield _reading(label, "bits_at_most", max(old), max(now.widths), 0)


def _reading(name: str, quantity: str, old: float, now: float | None, threshold: float) -> Finding:
    label = f"{name}: {_LABELS.get(quantity, quantity.replace('_', ' '))}"
    if now is None:
        return Finding(label, Outcome.VANISHED, f"{old:g}", kind="vanished")
    loss = old - now if quantity in _MORE_IS_BETTER else now - old
    cannot_run = quantity == "occupancy" and not now
    allowed = threshold * old if quantity in _TOLERATED and not cannot_run else 0
    outcome = Outcome.WORSE if loss > allowed else Outcome.BETTER if loss < 0 else Outcome.FINE
    style = ".0%" if quantity == "occupancy" else "g"
    kind = _KIND_OF.get(quantity, quantity)
    return Finding(label, outcome, f"{old:{style}}", f"{now:{style}}", now / old - 1 if old else None, kind=kind)
