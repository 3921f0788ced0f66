"""An 8-bit moment under torch's key: an fp32 tensor with no memory, which decodes the codes beside it when it is read.

Flattened checkpoints, torchtitan and offloaders take their keys from the live state, so it must list torch's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mpt.optim.state import tensors
from mpt.optim.state.eight_bit import Codes

_aten = torch.ops.aten


class Source:
    """What a moment and its views read."""

    def __init__(self, codes: Codes, name: str, owner: int | None = None) -> None:
        self.codes, self.name = codes, name
        self.owner = owner  # the id of the state that lists it, if it is no copy
        # Once it is written, it stays in fp32 until the next step. A moment may be coded relative to its square, so
        # encoding it before that square is loaded too would lose it.
        self.written: torch.Tensor | None = None

    def read(self) -> torch.Tensor:
        return self.codes.decode()[self.name] if self.written is None else self.written

    def for_writing(self) -> None:
        self.written = self.read()
        tensors.edits[0] += 1


class CodedMoment(torch.Tensor):
    """A view of it is another. So is a copy on another device, which holds codes. All other results are plain."""

    source: Source
    as_view: Callable[[torch.Tensor], torch.Tensor] | None  # which view of the moment it is, if not the whole

    __torch_function__ = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]
    nbytes = 0  # its codes stand beside it, and are counted there

    def __new__(cls, source: Source, as_view: Any = None) -> "CodedMoment":
        codes = source.codes.tensors[source.name][0]
        like = as_view(torch.empty_like(codes, dtype=torch.float32, device="meta")) if as_view else codes
        dtype, layout = like.dtype if as_view else torch.float32, (like.shape, like.stride(), like.storage_offset())
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=codes.device)
        vars(self).update(source=source, as_view=as_view)
        return self

    def _viewed(self, whole: torch.Tensor) -> torch.Tensor:
        return self.as_view(whole) if self.as_view else whole

    def decoded(self) -> torch.Tensor:
        return self._viewed(self.source.read())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, cls) and (result := first._without_decoding(func, args[1:], kwargs)) is not None:
            return result
        arguments = func._schema.arguments
        given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
        outputs = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
        for output in tree_leaves(outputs):
            if isinstance(output, cls):
                output.source.for_writing()
        plain_args, plain_kwargs = tree_map_only(cls, cls.decoded, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        return outputs[0] if len(outputs) == 1 and result is not None else result

    def _without_decoding(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        source = self.source
        if func is _aten.detach.default:
            return CodedMoment(source, self.as_view)
        is_move = func is _aten._to_copy.default and kwargs.get("device") and kwargs.get("dtype") in (None, self.dtype)
        if is_move and source.written is None:
            move = {key: kwargs[key] for key in ("device", "non_blocking") if key in kwargs}
            codes = source.codes.part(source.name, lambda tensor: tensor.to(**move, copy=True))
            return CodedMoment(Source(codes, source.name), self.as_view)
        if not func.is_view:
            return None

        def view(whole: torch.Tensor) -> Any:
            return func(self._viewed(whole), *args, **kwargs)

        shapes = func(torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta"), *args, **kwargs)
        if torch.is_tensor(shapes):
            return CodedMoment(source, view)
        return [CodedMoment(source, lambda whole, k=k: view(whole)[k]) for k in range(len(shapes))]

    # What code that goes through all of a state's tensors does with them, and a tensor without memory cannot

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "data":
            super().__setattr__(name, value)
        elif not isinstance(value, CodedMoment):  # else it is being moved, and its codes move under their own keys
            self.copy_(value)

    def untyped_storage(self) -> torch.UntypedStorage:
        return torch.UntypedStorage(0, device=self.device)

    def share_memory_(self) -> "CodedMoment":
        return self

    def record_stream(self, stream: Any) -> None:  # type: ignore[override]
        for tensor in tree_leaves(dict(self.source.codes.tensors)):
            tensor.record_stream(stream)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"CodedMoment({self.decoded()!r})"

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.decoded().numpy(force=force)
