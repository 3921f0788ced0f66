"""An 8-bit moment under torch's key: an fp32 tensor with no memory, which decodes when read and encodes when written.

Flattened checkpoints, torchtitan and offloaders take their keys from the live state, so it must list torch's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mpt.optim.state.eight_bit import Codes

_aten = torch.ops.aten


class CodedMoment(torch.Tensor):
    """A view of it is another. So is a copy on another device, which holds codes. All other results are plain."""

    codes: Codes
    moment: str
    owner: int | None  # the id of its parameter, if it is no more than another name for that one's codes
    as_view: Callable[[torch.Tensor], torch.Tensor] | None  # which view of the moment it is, if not the whole

    __torch_function__ = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]
    nbytes = 0  # its codes stand beside it, and are counted there

    def __new__(cls, codes: Codes, moment: str, owner: int | None = None, as_view: Any = None) -> "CodedMoment":
        stored = codes.tensors[moment][0]
        like = as_view(torch.empty_like(stored, dtype=torch.float32, device="meta")) if as_view else stored
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype if as_view else torch.float32,
            device=stored.device,
        )
        vars(self).update(codes=codes, moment=moment, owner=owner, as_view=as_view)
        return self

    def _viewed(self, whole: torch.Tensor) -> torch.Tensor:
        return self.as_view(whole) if self.as_view else whole

    def decoded(self) -> torch.Tensor:
        return self._viewed(self.codes.part(self.moment).decode()[self.moment])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, cls) and (result := first._without_decoding(func, args[1:], kwargs)) is not None:
            return result
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        outputs = [
            given.get(each.name) for each in func._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        written = {id(each.codes): each.codes for each in tree_leaves(outputs) if isinstance(each, cls)}
        floats = {key: codes.decode() for key, codes in written.items()}

        def plain(each: "CodedMoment") -> torch.Tensor:
            return each._viewed(floats[id(each.codes)][each.moment]) if id(each.codes) in floats else each.decoded()

        plain_args, plain_kwargs = tree_map_only(cls, plain, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        for key, codes in written.items():
            codes.encode_(floats[key])
        return outputs[0] if written and result is not None else result

    def _without_decoding(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is _aten.detach.default:
            return CodedMoment(self.codes, self.moment, self.owner, self.as_view)
        if func is _aten._to_copy.default and kwargs.get("device") and kwargs.get("dtype") in (None, self.dtype):
            move = {key: kwargs[key] for key in ("device", "non_blocking") if key in kwargs}
            codes = self.codes.part(self.moment, lambda tensor: tensor.to(**move, copy=True))
            return CodedMoment(codes, self.moment, None, self.as_view)
        if not func.is_view:
            return None

        def view(whole: torch.Tensor) -> Any:
            return func(self._viewed(whole), *args, **kwargs)

        shapes = func(torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta"), *args, **kwargs)
        if torch.is_tensor(shapes):
            return CodedMoment(self.codes, self.moment, None, view)
        return [CodedMoment(self.codes, self.moment, None, lambda x, k=k: view(x)[k]) for k in range(len(shapes))]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "data":
            super().__setattr__(name, value)
        elif not isinstance(value, CodedMoment):  # else it is being moved, and its codes move under their own keys
            self.copy_(value)

    def record_stream(self, stream: Any) -> None:  # type: ignore[override]
        """torch declares it to write, so it would encode."""
        for tensor in tree_leaves(dict(self.codes.tensors)):
            tensor.record_stream(stream)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.decoded()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"CodedMoment({self.decoded()!r})"

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.decoded().numpy(force=force)
