"""Named tensors in one allocation."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from mpt.engine import admission, buffers, layouts
from mpt.optim.text import as_dtype


class FlatBuffer(Mapping[str, torch.Tensor]):
    """Copies a mapping of tensors into one allocation, and maps the same names to views of it.

    Each view has its tensor's shape, and its strides too if that is dense (channels-last stays so). It starts on
    a multiple of 64 bytes. Tensors of several dtypes need `dtype`. Autograd does not see the copy.
    """

    def __init__(self, named_tensors: Mapping[str, torch.Tensor], dtype: torch.dtype | str | None = None) -> None:
        check_sources(named_tensors, "named_tensors")
        sources = list(named_tensors.values())
        if dtype is None:
            dtype = sources[0].dtype if sources else torch.float32
            if others := [name for name, source in named_tensors.items() if source.dtype != dtype]:
                raise ValueError(
                    f"{others[0]!r} is {named_tensors[others[0]].dtype}, but the first tensor is {dtype}; "
                    "pass dtype= to say which the buffer holds"
                )
        elif not isinstance(dtype := as_dtype(dtype), torch.dtype):
            raise TypeError(f"Invalid dtype: {dtype!r}; pass a torch.dtype such as torch.float32, or its name")
        device = sources[0].device if sources else torch.device("cpu")
        with torch.inference_mode(False):
            self._flat, views = buffers.allocate(list(map(layouts.layout_of, sources)), dtype, device)
            for view, source in zip(views, sources, strict=True):
                view.copy_(source.detach())
        self._views = dict(zip(named_tensors, views, strict=True))

    @property
    def flat(self) -> torch.Tensor:
        """The whole buffer in one dimension, with zeros between the views."""
        return self._flat

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._views:
            raise unknown_name(name, self)
        return self._views[name]

    def __contains__(self, name: object) -> bool:
        return name in self._views

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    # A mapping compares by its values, which tensors cannot answer with one bool.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        flat = self._flat
        return f"FlatBuffer({len(self)} tensors, {flat.nbytes} bytes, dtype={flat.dtype}, device='{flat.device}')"

    def __getstate__(self) -> dict[str, Any]:
        # `pickle` would give each view a copy of the whole buffer.
        places = {name: (view.shape, view.stride(), view.storage_offset()) for name, view in self._views.items()}
        return {"flat": self._flat, "places": places}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._flat = state["flat"]
        self._views = {name: self._flat.as_strided(*place).detach() for name, place in state["places"].items()}


def unknown_name(name: object, known: Mapping[str, Any]) -> KeyError:
    return KeyError(f"no tensor is named {name!r}; use one of {list(known)}")


def check_sources(named: Any, argument: str) -> None:
    """Raises unless `named` is a mapping of tensors that one buffer can hold."""
    if not isinstance(named, Mapping):
        raise TypeError(
            f"{argument} is a {type(named).__name__}; pass a mapping of names to tensors, "
            "such as dict(model.named_parameters())"
        )
    first = next(iter(named), None)
    for key, source in named.items():
        name = f"{argument}[{key!r}]"
        admission.check_plain(source, name)
        if source.is_quantized:
            raise TypeError(f"{name} is quantized; pass a dense tensor of floats or integers")
        if source.device != named[first].device:
            raise ValueError(
                f"{name} is on {source.device}, but {argument}[{first!r}] is on {named[first].device}; "
                "move them to one device"
            )
