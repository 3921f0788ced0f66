"""Compares two audits. Their readings are exact, so no statistics are needed."""

import functools
from collections.abc import Callable, Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any, TypeVar

from mpt.gate.audit_json import WIDTHS, AccessGroup, Audit, KernelRecord
from mpt.gate.findings import Comparison, Finding, Outcome, differences

_Key = TypeVar("_Key")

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
    partners |= _pair(base.script_kernels, new.script_kernels, _kernel_likeness)
    added = [name for name in new.readings if name not in partners.values()]
    findings, warnings = [Finding(name, Outcome.NEW) for name in added], differences(base.compilers, new.compilers)
    for name, before in base.readings.items():
        if (partner := partners.get(name)) is None:
            findings.append(Finding(name, Outcome.VANISHED))
            continue
        for quantity, old in before.items():
            findings.append(_reading(partner, quantity, old, new.readings[partner].get(quantity), threshold))
        if name in base.script_kernels:
            was, now = base.script_kernels[name], new.script_kernels[partner]
            findings += _widths(partner, was, now)
            warnings += [f"{partner}: {change}" for change in differences(was.variant, now.variant)]
    for name in added:
        if spilled := new.readings[name].get("spill_bytes"):
            findings.append(_reading(name, "spill_bytes", 0, spilled, threshold))
    return Comparison(_rule(threshold, bool(base.script_kernels)), findings, warnings)


def _rule(threshold: float, is_script: bool) -> str:
    growth = f"growth beyond {threshold * 100:g}%" if threshold else "any growth"
    if is_script:
        return (
            f"Failures: more spills, a narrower access, {growth} in registers, shared memory or instructions, "
            "or such a loss of occupancy."
        )
    return f"Failures: more spills, late loads or launches, a narrower access, {growth} in registers or instructions."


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
        return Finding(label, Outcome.VANISHED, f"{old:g}")
    loss = old - now if quantity in _MORE_IS_BETTER else now - old
    cannot_run = quantity == "occupancy" and not now
    allowed = threshold * old if quantity in _TOLERATED and not cannot_run else 0
    outcome = Outcome.WORSE if loss > allowed else Outcome.BETTER if loss < 0 else Outcome.FINE
    style = ".0%" if quantity == "occupancy" else "g"
    return Finding(label, outcome, f"{old:{style}}", f"{now:{style}}", now / old - 1 if old else None)
