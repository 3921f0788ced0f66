"""Which tensors hold a rule's slots, under which keys, and how state in any other format becomes that.

This is the only way to `eight_bit` and `coded_moment`: other modules do not know how a slot is stored.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from mpt.engine import layouts
from mpt.engine.distributed import shards
from mpt.engine.layouts import Layout
from mpt.kernels.slots import Extent
from mpt.kernels.specs import TORCH_DTYPES, Dtype, Rule, stored_as
from mpt.kernels.tables import Row
from mpt.optim.state import eight_bit, tensors
from mpt.optim.state.coded_moment import CodedMoment, Source
from mpt.optim.state.eight_bit import Codes

Values = dict[str, Any]  # one parameter's state, wherever it comes from


class Field(NamedTuple):
    """One tensor in a parameter's state."""

    dtype: torch.dtype
    column: int  # of its address in `Tables.rows`
    # From the shape of the parameter's shard to its own. None if it is laid out and sharded like the parameter, or
    # like the parameter's sums over the `dims`.
    shape: Callable[[torch.Size], torch.Size] | None = None
    starts_from_weight: bool = False
    dims: tuple[int, ...] = ()

    def layout(self, param_layout: Layout) -> Layout:
        if self.shape is None:
            return layouts.reduced(param_layout, self.dims) if self.dims else param_layout
        shape = self.shape(param_layout[0])
        return shape, tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))


class StateFormat:
    """Of the step count and a rule's slots, but for its globals."""

    def __init__(self, rule: Rule, state_dtype: torch.dtype) -> None:
        slots = [slot for slot in rule.slots if slot.extent != Extent.GLOBAL]
        self.names = [slot.name for slot in slots]
        self.fields = {"step": Field(torch.float32, Row.STEP, Extent.TENSOR.shape)}
        self._kinds: dict[str, str] = {}
        for k, (slot, coding) in enumerate(zip(slots, rule.codings(state_dtype), strict=False)):
            key, dtype, column = slot.name, TORCH_DTYPES[stored_as(coding)], rule.slot_column(k)
            if dtype == torch.int8:
                self._kinds[slot.name] = eight_bit.kind(coding, self.names)
                key, headers = eight_bit.keys(slot.name, self._kinds[slot.name])
                self.fields[headers] = Field(torch.int16, rule.header_column(k), eight_bit.headers_shape)
            if slot.extent == Extent.TENSOR:
                self.fields[key] = Field(torch.float64, column, slot.extent.shape)
            else:
                self.fields[key] = Field(dtype, column, None, slot.starts_from_weight, tuple(slot.extent.dims))
        self.narrowest = max(map(stored_as, rule.codings(state_dtype)), default=Dtype.FP32)  # for `UpdateSpec.state`
        self.from_weight = [slot.name for slot in rule.slots if slot.starts_from_weight]
        self.aliases = list(self._kinds)  # the slots whose names are not among the fields; see `with_aliases`
        self.coded_keys = [key for pair in self._kinds.items() for key in eight_bit.keys(*pair)]

    def needs_conversion(self, values: Values, layout: Layout) -> bool:
        """Whether slots must go through fp32: to or from 8 bits, into other blocks, or since one was set in fp32."""
        if any(name in self.fields for name in eight_bit.stored_kinds(values)):
            return True
        if not self._kinds:
            return False
        found = [shards.local(values.get(key)) for key in self.coded_keys]
        expected = [(self.fields[key].dtype, self.fields[key].layout(layout)[0]) for key in self.coded_keys]
        return (
            any(values.get(name) is not None for name in self._kinds)
            or eight_bit.stored_order(values) != eight_bit.block_order(layout)
            or [(getattr(each, "dtype", None), getattr(each, "shape", None)) for each in found] != expected
        )

    def convert(self, old: Values, new: Values, layout: Layout, to_shard: Callable[[str, Any], torch.Tensor]) -> Values:
        """Fills the `coded_keys` of `new` from `decoded` state, and returns the rest of that.

        `to_shard` checks a slot's value, and gives this rank's part of it.
        """
        order = eight_bit.block_order(layout) if self._kinds else None
        rest = {key: value for key, value in old.items() if key not in (*self._kinds, *self.coded_keys)}
        rest |= {eight_bit.ORDER_KEY: torch.tensor(order, device="cpu")} if order else {}
        if floats := {name: to_shard(name, old[name]) for name in self._kinds if old.get(name) is not None}:
            Codes.of(rest | new).encode_(floats)
        else:
            for key in self.coded_keys:
                tensors.zero_(new[key])
        return rest


format_of = cache(StateFormat)


def has_slot(values: Values, name: str) -> bool:
    return values.get(name) is not None or name in eight_bit.stored_kinds(values)


def decoded(values: Values, param: torch.Tensor, owner: str) -> Values:
    """With every slot as a tensor of floats under its name. One that is there already is kept."""
    if not (codes := Codes.of(values)).kinds:
        return values
    codes.check(shards.local(param).shape, owner)
    floats = {
        name: shards.wrapped_like(each, param) for name, each in codes.decode().items() if values.get(name) is None
    }
    return {key: value for key, value in values.items() if key not in eight_bit.stored_keys(values)} | floats


def with_aliases(values: Values, param: torch.Tensor, entry: Values) -> tuple[Values, list[Callable[[], object]]]:
    """What a parameter's live `entry` is to hold: `values`, with a `CodedMoment` under the name of each 8-bit slot.

    One that is there already stays, since a user may hold it. The calls, of C functions, point it at the new codes.
    """
    codes, aliases, calls = Codes.of(values), {}, list[Callable[[], object]]()
    for name in codes.kinds:
        new, old = CodedMoment(Source(codes.part(name), name, id(entry))), shards.local(entry.get(name))
        is_ours = isinstance(old, CodedMoment) and old.source.owner == id(entry) and old.source.name == name
        if is_ours and not old.as_view and _layout(old) == _layout(new):
            aliases[name] = entry[name]
            calls.append(partial(vars(old.source).update, vars(new.source)))
        else:
            aliases[name] = shards.wrapped_like(new, param)
    return aliases | values, calls


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.device


def is_written(alias: Any) -> bool:
    return isinstance(alias, CodedMoment) and alias.source.written is not None


def _restates(value: Any, name: str, values: Mapping[str, Any], param: torch.Tensor) -> bool:
    """Whether what stands under the name of an 8-bit slot says no more than its codes, as after an offloader."""
    shard, codes = shards.local(value), partial(Codes.of, values)
    if isinstance(shard, CodedMoment) and not is_written(shard):
        is_whole = shard.source.name == name and not shard.as_view
        return is_whole and (shard.source.owner == id(values) or shard.source.codes.is_part_of(codes()))
    if not isinstance(shard, torch.Tensor) or shard.shape != shards.local(param).shape or not shard.numel():
        return getattr(shard, "shape", None) == (0,)  # see `exported`
    codes().check(shard.shape, "a parameter")
    return torch.equal(codes().part(name).decode()[name].to(shard.device), shard)


def without_aliases(values: Mapping[str, Any], param: torch.Tensor) -> Values:
    """Without what only stands in for codes that are there too. Any other `CodedMoment` is decoded."""
    kinds = eight_bit.stored_kinds(values)
    return {
        key: value.clone() if isinstance(shards.local(value), CodedMoment) else value
        for key, value in values.items()
        if key not in kinds or not _restates(value, key, values, param)
    }


def exported(values: Values, param: torch.Tensor, is_resharded: bool, lazy_buffers: Collection[str]) -> Values:
    """8-bit slots leave as fp32 if they may be cut into other shards, since their blocks would not survive that.

    Otherwise torch's optimizers must not take such a checkpoint, and one that finds no lazy buffer would silently start
    afresh. So it gets an empty one, on which its step raises.
    """
    values = without_aliases(values, param)
    if is_resharded or shards.is_distributed(param):
        return decoded(values, param, "a parameter")
    return {
        name: torch.empty(0, device="cpu") for name in eight_bit.stored_kinds(values) if name in lazy_buffers
    } | values
