"""What deserves a look in the audit of a user's code. The report begins with it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from mpt.audit.readings import AccessReading, Event, ScriptKernel, ScriptReading, Work
from mpt.audit.report import cut

_MOST_LINES = 10  # under one heading


def _stops(reading: ScriptReading) -> Iterator[str]:
    tests = defaultdict(list)
    for test, work in reading.work.items():
        if work.stop:
            tests[f"{work.stop.place}, {cut(work.stop.what)}"].append(test)
    for stop, (first, *others) in tests.items():
        yield f"{first}{f' and {len(others)} more' * bool(others)}: at {stop}"


def _events(pick: Callable[[Work], list[Event]]) -> Callable[[ScriptReading], Iterator[str]]:
    def lines(reading: ScriptReading) -> Iterator[str]:
        places = {(str(each.place), each.what): each.place for work in reading.work.values() for each in pick(work)}
        return (f"{name} {what}: {cut(place.statement)}" for (name, what), place in places.items())

    return lines


def _kernels(describe: Callable[[ScriptKernel], str]) -> Callable[[ScriptReading], Iterator[str]]:
    """One line for each function, from the first of its compilations about which there is something to say."""

    def lines(reading: ScriptReading) -> Iterator[str]:
        families = defaultdict(list)
        for kernel in sorted(reading.kernels.values(), key=lambda each: -each.spill_bytes):
            families[kernel.function].append(describe(kernel))
        for function, said in families.items():
            if found := list(filter(None, said)):
                yield f"{function}: {found[0]}{f' ({len(found)} of {len(said)} compilations)' * (len(said) > 1)}"

    return lines


def _places(accesses: Sequence[AccessReading]) -> str:
    return ", ".join(dict.fromkeys(f"{each.file}:{each.line}" for each in accesses))


def _is_narrow(access: AccessReading) -> bool:
    """A thread moves enough for a full vector, in pieces of a quarter or less."""
    return access.kind != "atomic" and access.bits is not None and access.bits <= 32 and access.count >= 8


_HEADINGS: dict[str, Callable[[ScriptReading], Iterator[str]]] = {
    "Stopped early, so the rest was not seen": _stops,
    "Not followed as a GPU would run it, so work may be missing": _events(lambda work: work.blind_spots),
    "Cannot run": _kernels(lambda kernel: "" if kernel.occupancy else f"too much of {kernel.limited_by}"),
    "Spills": _kernels(lambda kernel: f"up to {kernel.spill_bytes} bytes" * bool(kernel.spill_bytes)),
    "Narrow accesses": _kernels(lambda kernel: _places(list(filter(_is_narrow, kernel.accesses)))),
    "Atomics": _kernels(lambda kernel: _places([each for each in kernel.accesses if each.kind == "atomic"])),
    "The host waits": _events(lambda work: work.waits),
}


def summary(readings: Mapping[str, ScriptReading]) -> str:
    sections = []
    for heading, find in _HEADINGS.items():
        targets = defaultdict(list)
        for target, reading in readings.items():
            for line in find(reading):
                targets[line].append(target)
        lines = [line + f" [{', '.join(on)}]" * (len(on) < len(readings)) for line, on in targets.items()]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES - 1 :] = [f"and {len(lines) - _MOST_LINES + 1} more, which --json lists"]
        sections += ["\n  ".join([f"{heading}:", *lines])] if lines else []
    return "\n".join(sections) or "Nothing stands out: no spill, narrow access, atomic or wait, and nothing was missed."
