"""What a comparison finds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum


class Outcome(Enum):
    """What the gate concludes about one case. The report lists cases in this order."""

    WORSE = "FAIL"
    VANISHED = "FAIL: vanished"
    REPORTED = "worse, but not in --fail-on"
    UNCLEAR = "too noisy to decide"
    TOO_FEW = "too few samples to decide"
    ZERO = "too fast for the clock to decide"
    OTHER_DEVICE = "not judged: other device, no reference"
    EXCUSED = "more, in place of atomics"
    REMOVED = "allowed to vanish"
    BETTER = "better"
    FINE = "ok"
    NEW = "new"


FAILING = (Outcome.WORSE, Outcome.VANISHED)
JUDGED = (*FAILING, Outcome.REPORTED, Outcome.EXCUSED, Outcome.UNCLEAR, Outcome.REMOVED, Outcome.BETTER, Outcome.FINE)


@dataclass(frozen=True)
class Finding:
    name: str
    outcome: Outcome
    base: str = "-"
    new: str = "-"
    change: float | None = None  # 0.2 for 20% more
    against: str = ""  # the reference that the change is relative to
    kind: str = ""  # of an audit's reading, as `--fail-on` names it


@dataclass(frozen=True)
class Comparison:
    rule: str
    findings: list[Finding]
    warnings: list[str] = field(default_factory=list)

    undecided: bool = False  # no timing could be judged, or two audits have nothing in common
    is_of_audits: bool = False

    @property
    def is_judged(self) -> bool:
        return bool(self.count(*JUDGED)) and not self.undecided

    def count(self, *outcomes: Outcome) -> int:
        return sum(finding.outcome in outcomes for finding in self.findings)


def differences(base: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """A warning for each fact about the machine or the compilers on which two files disagree."""
    return [
        f"{fact} differs: {base.get(fact) or 'none'} in the base, {new.get(fact) or 'none'} now"
        for fact in {**base, **new}
        if base.get(fact) != new.get(fact)
    ]
