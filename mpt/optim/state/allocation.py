"""Keeps each parameter's state complete, in the right format, and where kernels can use it.

New state is built aside, so that a failure on the way loses nothing. A tensor that fits stays where it is, whoever
made it. One that does not is copied, and never written: its owner may still be using it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from mpt.engine import admission, layouts, overlap
from mpt.engine.distributed import shards
from mpt.engine.layouts import Layout
from mpt.optim.groups import GroupSpec, ParamRef
from mpt.optim.state import formats, master_bits, tensors
from mpt.optim.state.formats import Field, Values
from mpt.optim.state.tensors import ParamState, States

TRAINING_WEIGHT = "training_weight"  # in a checkpoint that was saved while other weights were swapped into the model


class StateSpec(NamedTuple):
    """The state that one parameter should have."""

    ref: ParamRef
    group: GroupSpec
    fields: dict[str, Field]
    layout: Layout


def state_spec(ref: ParamRef, group: GroupSpec, master_keys: Sequence[str | None] | None = None) -> StateSpec:
    """With the master that the group asks for, or with these."""
    if master_keys is None:
        master_keys = [master_bits.KEYS.get(group.master_format(ref.param.dtype, ref.name))]
    group = group.of(ref.param)
    fields = group.format.fields | {key: master_bits.FIELDS[key] for key in master_keys if key}
    return StateSpec(ref, group, fields, layouts.layout_of(ref.weight, group.by_units))


def _fits(spec: StateSpec, key: str, value: Any) -> bool:
    field, tensor = spec.fields[key], shards.local(value)
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != field.dtype:
        return False
    if not field.shape and shards.shard_spec(value) != shards.shard_spec(spec.ref.summed(field.dims).param):
        return False
    try:
        admission.admit(tensor, key, [tensor.dtype])
    except (TypeError, ValueError):
        return False
    layout = field.layout(spec.layout)
    laid_out = layouts.has_layout(tensor, layout) or (not layout[0] and field.shape and tensor.numel() == 1)
    return bool(laid_out) and tensor.device == spec.ref.weight.device


def _stale_keys(spec: StateSpec, values: Values) -> list[str]:
    """The keys for which `values` holds nothing that kernels can use as it is."""
    state_format = spec.group.format
    coded = state_format.coded_keys if state_format.needs_conversion(values, spec.layout) else ()
    return [key for key in spec.fields if key in coded or not _fits(spec, key, values.get(key))]


def is_ready(spec: StateSpec, entry: Values) -> bool:
    return not _stale_keys(spec, formats.without_aliases(entry, spec.ref.param))


def reallocate(specs: Sequence[StateSpec], olds: Sequence[Values], keys: Sequence[list[str]]) -> list[Values]:
    """Each parameter's next state, with new tensors under these of its keys, filled from the old or else afresh."""
    converts = [spec.group.format.needs_conversion(old, spec.layout) for spec, old in zip(specs, olds, strict=True)]
    wanted: dict[tuple[str, torch.dtype, torch.device], list[int]] = {}
    for index, (spec, stale) in enumerate(zip(specs, keys, strict=True)):
        for key in dict.fromkeys([*stale, *(spec.group.format.coded_keys if converts[index] else ())]):
            wanted.setdefault((key, spec.fields[key].dtype, spec.ref.weight.device), []).append(index)
    news: list[Values] = [{} for _ in specs]
    with torch.inference_mode(False), torch.no_grad():
        for (key, dtype, device), indices in wanted.items():
            shapes = [specs[index].fields[key].layout(specs[index].layout) for index in indices]
            for index, tensor in zip(indices, tensors.allocate(shapes, dtype, device), strict=True):
                news[index][key] = tensor
        return list(map(_filled, specs, olds, news, converts))


def _filled(spec: StateSpec, old: Values, new: Values, converts: bool) -> Values:
    ref, state_format = spec.ref, spec.group.format
    if converts:
        old = state_format.convert(formats.decoded(old, ref.param, ref.name), new, spec.layout, ref.shard_of)
    for key in new.keys() - (state_format.coded_keys if converts else ()):
        _fill(new[key], key, spec, old.get(key))
    return old | {key: _wrapped(tensor, spec.fields[key], ref.param) for key, tensor in new.items()}


def _wrapped(tensor: torch.Tensor, field: Field, param: torch.Tensor) -> torch.Tensor:
    if field.dims:
        return shards.reduced_like(param, tensor, field.dims)
    return tensor if field.shape else shards.wrapped_like(tensor, param)


def _fill(tensor: torch.Tensor, key: str, spec: StateSpec, value: Any) -> None:
    ref, field = spec.ref, spec.fields[key]
    if value is None and key == "master":
        tensor.copy_(ref.weight)
    elif value is None and field.starts_from_weight:
        tensor.fill_(torch.nan)  # see `Slot`
    elif value is None:
        tensors.zero_(tensor)
    elif field.shape is None:
        tensor.copy_(ref.summed(field.dims).shard_of(key, value))
    elif isinstance(value, int | float):
        tensor.fill_(value)
    else:
        ref.check_state(key, value, tensor.shape)
        tensor.copy_((shards.scalar(value, key) if not tensor.ndim else value).reshape(tensor.shape))


def placeholders(group: GroupSpec) -> Values:
    """A flattened distributed checkpoint loads only the keys of the live state, so that lists this one too."""
    return {TRAINING_WEIGHT: torch.empty(0, device="cpu")} if group.evaluates else {}


def refuse_training_weight(ref: ParamRef, group: GroupSpec, entry: Values) -> None:
    """`Optimizer.load_state_dict` takes it out. Other loaders, such as ZeRO's, would resume from the averages."""
    is_placeholder = getattr(entry.get(TRAINING_WEIGHT), "shape", None) == (0,)
    if TRAINING_WEIGHT in entry and TRAINING_WEIGHT not in group.format.names and not is_placeholder:
        raise RuntimeError(
            f"the state of {ref.name} was saved within ema_weights() or after eval(), so the model's part holds other "
            f"weights; for each parameter, pop '{TRAINING_WEIGHT}' from its state and load that into the model, on "
            "every rank"
        )


def _usable(spec: StateSpec, entry: Values) -> Values:
    """What of a parameter's state goes into its next."""
    param = spec.ref.param
    master = master_bits.key_in(entry, param.dtype, param.shape)
    refuse_training_weight(spec.ref, spec.group, entry)
    values = formats.without_aliases(entry, param)
    values = {key: value for key, value in values.items() if key == master or key not in master_bits.FIELDS}
    for key in set(spec.group.lazy_buffers) & set(spec.group.format.names):
        if formats.has_slot(values, key):
            values["step"] = 1.0 if values.get("step") is None else values["step"]
        elif values.get("step") is not None:
            values["step"] = 0.0
    return values


def _add_overlapping(
    specs: Sequence[StateSpec], olds: Sequence[Values], stale: Sequence[list[str]], grads: Sequence[Any]
) -> None:
    """A user's tensor that shares memory with anything else in the step does not fit either."""
    kept = [(k, key) for k, spec in enumerate(specs) for key in spec.fields if key not in stale[k]]
    listed = [*(olds[k][key] for k, key in kept), *(spec.ref.param for spec in specs), *grads]
    for pair in overlap.pairs([shards.local(each) for each in listed if each is not None], len(kept)) if kept else ():
        for k, key in (kept[index] for index in pair if index < len(kept)):
            stale[k].extend({key} - set(stale[k]))


class Change(NamedTuple):
    """State that is ready to be put in place."""

    values: list[Values]  # for each spec, all that its entry will hold
    commit: list[Callable[[], object]]  # C functions, for `launches.run_atomically`


def materialize(specs: Sequence[StateSpec], state: States, grads: Sequence[torch.Tensor | None] = ()) -> Change:
    """What brings the optimizer's `state` to what the specs say, keeping every fp32 value."""
    entries = [state[spec.ref.param] if spec.ref.param in state else ParamState() for spec in specs]
    owners: dict[int, ParamRef] = {}
    for spec, entry in zip(specs, entries, strict=True):
        if (owner := owners.setdefault(id(entry), spec.ref)) is not spec.ref:
            raise ValueError(f"{owner.name} and {spec.ref.name} have one dict as their state; give each its own")
        if not isinstance(entry, dict):
            raise TypeError(f"the state of {spec.ref.name} is a {type(entry).__name__}; use a dict")
    olds = list(map(_usable, specs, entries))
    stale = list(map(_stale_keys, specs, olds))
    _add_overlapping(specs, olds, stale, grads)
    # Hashing a tensor runs Python code, but merging a dict of them does not.
    added: dict[torch.Tensor, Values] = {}
    merge: Any = dict.update if isinstance(state, tensors.State) else type(state).update
    change = Change([], [partial(merge, state, added)])
    for spec, entry, old, new in zip(specs, entries, olds, reallocate(specs, olds, stale), strict=True):
        new = {key: value for key, value in new.items() if key in spec.fields or key not in master_bits.FIELDS}
        new, retargets = formats.with_aliases(placeholders(spec.group) | new, spec.ref.param, entry)
        change.values.append(new)
        change.commit.extend(retargets)
        if (weight := master_bits.converted_weight(spec.ref, entry, old, new)) is not None:
            change.commit.append(partial(spec.ref.weight.detach().copy_, weight))
        # Through the base classes, whose methods are C functions. One edit is counted for all.
        plain = dict if isinstance(entry, ParamState) else type(entry)
        change.commit.extend(partial(plain.pop, entry, key) for key in entry.keys() - new.keys())
        change.commit.append(partial(plain.update, entry, new))
        if spec.ref.param not in state:
            added[spec.ref.param] = entry
        if getattr(entry, "has_pending_master", False):
            change.commit.append(partial(setattr, entry, "has_pending_master", False))
    tensors.edits[0] += 1
    return change
