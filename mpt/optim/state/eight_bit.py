"""8-bit moments as they lie in a parameter's state. `kernels.quantization` has the codes themselves.

A moment `x` is `x_codes`, of the parameter's shape, and a 1-D tensor of headers whose key says how it is coded. Blocks
run through a parameter's own memory, or its shard's; `block_order` lists the dimensions if that is not contiguous.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from mpt.engine import admission
from mpt.engine.distributed import shards
from mpt.engine.layouts import Layout
from mpt.kernels import conversion
from mpt.kernels.slots import Coding
from mpt.kernels.tables import BLOCK

ORDER_KEY = "block_order"
_RELATIVE = "over_"  # and the name of its square

Kinds = Mapping[str, str]  # for each 8-bit moment, the word for its code


def kind(coding: int, names: Sequence[str]) -> str:
    return Coding(coding).name.lower() if coding >= Coding.SQUARE else _RELATIVE + names[coding]


def keys(name: str, kind: str) -> tuple[str, str]:
    """Of its codes and of its headers."""
    return f"{name}_codes", f"{name}_{kind}_headers"


def stored_kinds(values: Mapping[str, Any]) -> Kinds:
    def ending_in(suffix: str) -> list[str]:
        return [key.removesuffix(suffix) for key in values if isinstance(key, str) and key.endswith(suffix)]

    pairs = ((name, key.removeprefix(f"{name}_")) for name in ending_in("_codes") for key in ending_in("_headers"))
    return {
        name: word
        for name, word in pairs
        if keys(name, word)[1] in values and (word in ("square", "signed") or word.startswith(_RELATIVE))
    }


def stored_keys(values: Mapping[str, Any]) -> set[str]:
    return {key for pair in stored_kinds(values).items() for key in keys(*pair)} | (values.keys() & {ORDER_KEY})


def headers_shape(shape: torch.Size) -> torch.Size:
    return torch.Size([-(-shape.numel() // BLOCK)])


def block_order(layout: Layout) -> list[int] | None:
    """The dimensions from the slowest in memory to the fastest; None if that is their own order."""
    shape, strides = layout
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    long = [dim for dim in order if shape[dim] > 1]
    return None if long == sorted(long) or not shape.numel() else order


def stored_order(values: Mapping[str, Any]) -> list[int] | None:
    return None if values.get(ORDER_KEY) is None else [int(dim) for dim in values[ORDER_KEY].tolist()]


class Codes(NamedTuple):
    """A parameter's 8-bit moments, of this rank's shard."""

    kinds: Kinds
    tensors: Mapping[str, tuple[torch.Tensor, ...]]  # for each, its codes and its headers
    order: list[int] | None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Codes":
        kinds = stored_kinds(values)
        tensors = {name: tuple(shards.local(values[key]) for key in keys(name, kinds[name])) for name in kinds}
        return cls(kinds, tensors, stored_order(values))

    def check(self, shape: torch.Size, owner: str) -> None:
        for name, tensors in self.tensors.items():
            found = [(getattr(each, "dtype", None), getattr(each, "shape", None)) for each in tensors]
            if (
                found != [(torch.int8, shape), (torch.int16, headers_shape(shape))]
                or self._square(name) not in self.kinds
            ):
                raise ValueError(
                    f"the 8-bit '{name}' of {owner} does not fit it, or is incomplete; load a checkpoint of this "
                    "model, and to edit moments, convert them to float32 first"
                )
            for tensor in tensors:
                admission.check_plain(tensor, f"the 8-bit '{name}' of {owner}")

    def _square(self, name: str) -> str:
        """The moment that it is stored relative to, or else itself."""
        return self.kinds[name].removeprefix(_RELATIVE) if self.kinds[name].startswith(_RELATIVE) else name

    def part(self, name: str, copy: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor) -> "Codes":
        """Only what it takes to decode one moment."""
        kinds = {each: self.kinds[each] for each in (name, self._square(name))}
        return Codes(kinds, {each: tuple(map(copy, self.tensors[each])) for each in kinds}, self.order)

    def is_part_of(self, other: "Codes") -> bool:
        """By value. Unless they are the very same tensors, it waits for the device."""
        if self.order != other.order or not self.kinds.items() <= other.kinds.items():
            return False
        pairs = (pair for name, ours in self.tensors.items() for pair in zip(ours, other.tensors[name], strict=True))
        return all(ours is theirs or torch.equal(ours.to(theirs.device), theirs) for ours, theirs in pairs)

    def _in_order(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.permute(self.order) if self.order else tensor

    def _flat(self) -> tuple[list[torch.Tensor], list[torch.Tensor], list[int]]:
        names = list(self.kinds)
        codings = [
            Coding[self.kinds[n].upper()] if self._square(n) == n else names.index(self._square(n)) for n in names
        ]
        codes, headers = zip(*self.tensors.values(), strict=True)
        return [self._in_order(each).reshape(-1) for each in codes], list(headers), codings

    def decode(self) -> dict[str, torch.Tensor]:
        codes, headers, codings = self._flat()
        floats = [torch.empty_like(each, dtype=torch.float32) for each in codes]
        conversion.decode_moments(codes, headers, codings, floats)
        shape = self._in_order(next(iter(self.tensors.values()))[0]).shape
        back = sorted(range(len(shape)), key=self.order.__getitem__) if self.order else list(range(len(shape)))
        return {name: flat.view(shape).permute(back) for name, flat in zip(self.kinds, floats, strict=True)}

    def encode_(self, floats: Mapping[str, torch.Tensor]) -> None:
        """To nearest, with zeros for what is missing. What `decode` gave comes back exactly."""
        codes, headers, codings = self._flat()
        sources = [self._in_order(floats[name]).reshape(-1) if name in floats else None for name in self.kinds]
        conversion.encode_moments(sources, codings, codes, headers)
