"""Compares two audits. Their readings are exact, so no statistics are needed."""

from __future__ import annotations

from mpt.gate.audit_json import WIDTHS, Audit
from mpt.gate.findings import Comparison, Finding, Verdict, differences

# The threshold applies to these alone.
_MAY_GROW = ("registers", "instructions_per_element")
_LABELS = {
    "fp32_bits": "bits in an fp32 access",
    "half_bits": "bits in a 16-bit access",
    "misaligned_bits": "bits in a gradient load",
    "instructions_per_element": "instructions an element",
}


def compare(base: Audit, new: Audit, threshold: float = 0.0) -> Comparison:
    findings = [Finding(name, Verdict.NEW) for name in new.readings if name not in base.readings]
    for name, before in base.readings.items():
        if name not in new.readings:
            findings.append(Finding(name, Verdict.VANISHED))
            continue
        for quantity, old in before.items():
            findings.append(_reading(name, quantity, old, new.readings[name].get(quantity), threshold))
    for name, after in new.readings.items():
        if name not in base.readings and after.get("spill_bytes"):
            findings.append(_reading(name, "spill_bytes", 0, after["spill_bytes"], threshold))
    growth = f"growth beyond {threshold * 100:g}%" if threshold else "any growth"
    rule = f"Failures: more spills, late loads or launches, a narrower access, {growth} in registers or instructions."
    return Comparison(rule, findings, differences(base.compilers, new.compilers))


def _reading(name: str, quantity: str, old: float, now: float | None, threshold: float) -> Finding:
    label = f"{name}: {_LABELS.get(quantity, quantity.replace('_', ' '))}"
    if now is None:
        return Finding(label, Verdict.VANISHED, f"{old:g}")
    loss = old - now if quantity in WIDTHS else now - old
    allowed = threshold * old if quantity in _MAY_GROW else 0
    verdict = Verdict.WORSE if loss > allowed else Verdict.BETTER if loss < 0 else Verdict.FINE
    return Finding(label, verdict, f"{old:g}", f"{now:g}", now / old - 1 if old else None)
