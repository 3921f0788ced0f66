"""The control flow of a listing. An instruction is known by its position."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise

from mpt.audit.machine import Listing


class Flow:
    def __init__(self, code: Listing) -> None:
        self._code, self._end = code.instructions, len(code.instructions)
        targets = code.labels | {"": self._end}
        self._next = [
            ([at + 1] if each.falls_through else []) + ([] if each.jump is None else [targets[each.jump]])
            for at, each in enumerate(self._code)
        ] + [[]]
        self._entered = {targets[each.jump] for each in self._code if each.jump is not None}

    def _route(self, start: int, goal: int, closed: set[int]) -> list[int] | None:
        """The fewest instructions that run from `start` until `goal` is next."""
        before: dict[int, int] = {}
        waiting = deque([start])
        while waiting and goal not in before:
            at = waiting.popleft()
            for following in self._next[at]:
                if following not in before and following not in closed:
                    before[following] = at
                    waiting.append(following)
        if goal not in before:
            return None
        route = [before[goal]]
        while route[-1] != start:
            route.append(before[route[-1]])
        return route[::-1]

    def together(self, first: int, second: int) -> bool:
        """Whether neither of two instructions can run without the other."""
        if all(self._code[at].jump is None and at + 1 not in self._entered for at in range(first, second)):
            return True
        return not self._route(first, self._end, {second}) and not self._route(0, second, {first})

    def round_trip(self, stops: Sequence[int]) -> list[int]:
        """The shortest turn of the loop that holds `stops`, from the first on; without a loop, the whole program.

        It goes round calls where it can: they are the slow paths of division and square root.
        """
        calls = {at for at, each in enumerate(self._code) if each.calls}

        def leg(start: int, goal: int) -> list[int]:
            return self._route(start, goal, calls) or self._route(start, goal, set()) or []

        inside = [at for start, goal in pairwise(stops) for at in leg(start, goal)]
        return inside + (leg(stops[-1], stops[0]) or leg(stops[-1], self._end) + leg(0, stops[0]))
