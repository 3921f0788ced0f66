"""Sends Ctrl-C at chosen lines of a call, and checks what it leaves behind."""

import contextlib
import itertools
import linecache
import signal
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tests.contracts.runs import start, tensors
from tests.tracing import PACKAGE, lines_of, traced


class Scene(NamedTuple):
    call: Callable
    observe: Callable  # everything that the call may write, as plain values
    then: Callable = lambda: None  # what a user does once the call has gone through
    by_parameter: bool = False  # whether `observe` lists parameters, each of which may be old or new by itself

    def parts(self):
        return self.observe() if self.by_parameter else [self.observe()]


def step_of(row, device="cpu", earlier_steps=1):
    """A step of a row of the contracts' table."""
    run = start(row, device).train(*range(earlier_steps))
    run.backward(tensors(earlier_steps))

    def listed(entry):
        """State with a count of 0 is as good as none."""
        keys = entry if entry.get("step", earlier_steps) else ("weight", "fp32 value")
        return {key: entry[key].tolist() for key in keys}

    def observe():
        entries = list(map(listed, run.values()))
        return (entries, run.scaler.state_dict()) if run.scaler else entries

    return Scene(run.update, observe, run.finish, by_parameter=row.entry == "in_backward")


def carry_on(scene):
    """What comes of making the call again, for each part. A scaler may refuse one that has gone through."""
    try:
        scene.call()
    except RuntimeError as error:
        if "update()" not in str(error):
            raise
    after_call = scene.parts()
    scene.then()
    return list(zip(after_call, scene.parts(), strict=True))


def interrupt(call, line, visit):
    """With a real signal, which mpt may put off. It must arrive, and Python's handler must be back afterwards."""
    visits, sent, arrived = itertools.count(1), [], []

    def on_line(reached):
        if reached == line and next(visits) == visit:
            sent.append(line)
            signal.raise_signal(signal.SIGINT)

    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        try:
            traced(call, on_line)
        except KeyboardInterrupt:
            arrived.append(line)
        assert arrived == sent, f"the interrupt at {line} was lost"
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, line


def takes_signals(line):
    """A tracer also stops between a `with` block and its exit, and at a bare `try`, where no signal is handled."""
    return not linecache.getline(*line).lstrip().startswith(("with ", "try:"))


def visits_of(call):
    """How often the call reaches each of mpt's lines."""
    return Counter(filter(takes_signals, lines_of(call)))


def last_visits(visits):
    """In a loop, the last visit has the most work half done."""
    return visits.items()


def all_visits(visits):
    return [(line, visit) for line, count in visits.items() for visit in range(1, count + 1)]


def check_interrupts(build, choose_visits):
    """After each interrupt everything is old or everything is new, and the next call is right."""
    carry_on(build())  # compiles the kernels
    untouched, done = build(), build()
    visits = visits_of(done.call)
    old, new = untouched.parts(), done.parts()
    after_old, after_new = carry_on(untouched), carry_on(done)
    assert old != new

    faults, stopped_early = [], 0
    for line, visit in choose_visits(visits):
        scene, place = build(), f"{line[0].removeprefix(PACKAGE)}:{line[1]}, visit {visit}"
        interrupt(scene.call, line, visit)
        found = scene.parts()
        stopped_early += found == old
        if any(part not in (old[k], new[k]) for k, part in enumerate(found)):
            faults.append(f"{place}: neither old nor new")
        elif carry_on(scene) != [(after_old if part == old[k] else after_new)[k] for k, part in enumerate(found)]:
            faults.append(f"{place}: the next call is wrong")
    assert not faults, "\n".join(faults)
    assert stopped_early
