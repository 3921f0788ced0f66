"""The forms in which users hand over tensors: one, an iterable, or a mapping, with `None` among them."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from mpt.engine.admission import DeviceScalar, Operand

Tensors = torch.Tensor | Iterable[torch.Tensor | None] | Mapping[Any, torch.Tensor | None] | None

_PLAIN = {torch.Tensor, torch.nn.Parameter}


class TensorArgs:
    """Flattens an argument into a list, and rebuilds results in the form that the argument had."""

    def __init__(self, given: Tensors, argument: str) -> None:
        self.argument, self.is_single = argument, False
        self.keys: list[Any] | None = None
        if type(given) is list:  # the usual case, ahead of the slow tests for abstract classes
            self.values: list[Any] = given
        elif given is None or isinstance(given, torch.Tensor):
            self.values, self.is_single = [given], True
        elif isinstance(given, Mapping):
            self.values, self.keys = list(given.values()), list(given)
        elif isinstance(given, Iterable) and not isinstance(given, str):
            self.values = list(given)
        else:
            kind = type(given).__name__
            raise TypeError(f"{argument} is a {kind}; pass a tensor, an iterable of tensors or a mapping of them")
        self._all_plain = _PLAIN.issuperset(map(type, self.values))
        if not self._all_plain:
            for index, value in enumerate(self.values):
                if value is not None and not isinstance(value, torch.Tensor):
                    raise TypeError(f"{self.name(index)} is a {type(value).__name__}; pass a tensor or None")

    def name(self, index: int) -> str:
        if self.is_single:
            return self.argument
        return f"{self.argument}[{index if self.keys is None else self.keys[index]!r}]"

    def distinct(self, partner: "TensorArgs | None" = None, written: "TensorArgs | None" = None) -> Sequence[int]:
        """The index of each tensor's first appearance; with a partner, of each pair's.

        `written` is this argument or its partner. It is an error if one of its tensors is in two distinct pairs.
        """
        if self._all_plain and len(set(map(id, (written or self).values))) == len(self.values):
            return range(len(self.values))
        first: dict[Any, int] = {}
        for index, value in enumerate(self.values):
            if value is not None:
                first.setdefault(id(value) if partner is None else (id(value), id(partner.values[index])), index)
        indices = list(first.values())
        if partner and written:
            written._check_written_once(indices, partner if written is self else self)
        return indices

    def _check_written_once(self, indices: Sequence[int], partner: "TensorArgs") -> None:
        first: dict[int, int] = {}
        for index in indices:
            if (earlier := first.setdefault(id(self.values[index]), index)) != index:
                raise ValueError(
                    f"{self.name(earlier)} and {self.name(index)} are one tensor, but {partner.name(earlier)} and "
                    f"{partner.name(index)} are not; make a call for each"
                )

    def operand(self, indices: Sequence[int]) -> Operand:
        if len(indices) == len(self.values):
            return Operand(self.values, self.name)
        return Operand([self.values[index] for index in indices], lambda k: self.name(indices[k]))

    def places(self, indices: Sequence[int], partner: "TensorArgs | None" = None) -> list[int | None]:
        """For each entry, its position among the `distinct` ones, or None if the entry is None."""
        keys = [(id(value), id(partner.values[k]) if partner else 0) for k, value in enumerate(self.values)]
        place = {keys[index]: k for k, index in enumerate(indices)}
        return [place.get(key) for key in keys]

    def rebuild(
        self, indices: Sequence[int], results: Sequence[torch.Tensor], partner: "TensorArgs | None" = None
    ) -> Any:
        """The results for the `distinct` entries, in the form that was given."""
        if len(indices) == len(self.values):
            return self.shaped(list(results))
        return self.shaped([None if place is None else results[place] for place in self.places(indices, partner)])

    def shaped(self, values: list[Any]) -> Any:
        """One value for each entry, in the form that was given."""
        if self.is_single:
            return values[0]
        return values if self.keys is None else dict(zip(self.keys, values, strict=True))

    def paired_with(self, given: Tensors, argument: str) -> "TensorArgs":
        """Another argument, in this one's order: two mappings pair by name, and anything else by position."""
        other = TensorArgs(given, argument)
        if self.keys is not None and other.keys is not None and self.keys != other.keys:
            by_key = dict(zip(other.keys, other.values, strict=True))
            for has, lacks in ((self, other), (other, self)):
                known = set(lacks.keys or ())
                if missing := [key for key in has.keys or () if key not in known]:
                    raise ValueError(
                        f"{has.argument} has {missing[0]!r}, but {lacks.argument} has not; use the same names"
                    )
            other.keys, other.values = self.keys, [by_key[key] for key in self.keys]
        if len(self.values) != len(other.values):
            raise ValueError(
                f"{self.argument} has {len(self.values)} entries, but {argument} has {len(other.values)}; "
                "pass one for each, with None where there is no gradient"
            )
        if other._all_plain:
            return other
        for index, (mine, theirs) in enumerate(zip(self.values, other.values, strict=True)):
            if mine is not None and theirs is None:
                raise ValueError(f"{other.name(index)} is None, but {self.name(index)} is not; pass a tensor for it")
        return other


def limit(value: Any, name: str) -> float:
    """Checks that `value` is a number from zero to infinity, and returns it as a float."""
    if type(value) is float and value >= 0:
        return value
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = DeviceScalar(value, name).tensor.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"Invalid {name}: {value!r}; pass a number")
    if not 0 <= (number := float(value)) <= math.inf:
        raise ValueError(f"Invalid {name}: {number}; it must not be negative or NaN")
    return number
