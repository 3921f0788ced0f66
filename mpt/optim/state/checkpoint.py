"""State dicts that keep every bit. torch's own loading casts all state to the parameter's dtype."""

import copy
import numbers
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from mpt.engine.distributed import shards
from mpt.optim import averages, frameworks
from mpt.optim.groups import Group, GroupSpec, ParamRef, param_refs
from mpt.optim.masters import Masters
from mpt.optim.state import formats, master_bits
from mpt.optim.state.allocation import TRAINING_WEIGHT, placeholders, reallocate, state_spec
from mpt.optim.state.formats import Values
from mpt.optim.state.tensors import ParamState, State, States
from mpt.optim.swap import Weights, or_else

# The version stands in every parameter group, the one place where distributed checkpoints keep extra keys.
FORMAT_KEY, FORMAT = "mpt_format", 1
# Saved while other weights were swapped into the model. The parameters' state then holds their training weights.
_FORMAT_WHILE_SWAPPED = 2

# How state is stored is the choice of the optimizer that loads, not of the one that saved.
_KEPT_OPTIONS = ("master", "state_dtype", "replicated", FORMAT_KEY, "param_names")


def check_format(version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(f"the checkpoint has format {version}, and this version reads up to {newest}; upgrade mpt")


def export(
    packed: dict[str, Any], masters: Masters, lazy_buffers: Collection[str], training_weights: Weights | None
) -> None:
    """Completes the state dict that torch has packed."""
    is_resharded = frameworks.is_distributed_checkpoint_calling()
    refs = [ref for ref in param_refs(masters.groups) if ref.position in packed["state"]]
    is_primed = is_resharded and not training_weights and all(_is_only_primed(ref, masters) for ref in refs)
    for ref in refs:
        entry, group = packed["state"][ref.position], masters.spec_of(ref.group)
        values = formats.exported(entry, ref.param, is_resharded, lazy_buffers)
        master_bits.export_(ref, entry, values)
        # A distributed checkpoint loads into these very tensors, and leaves alone those that it lacks.
        for name in group.of(ref.param).format.from_weight if is_primed and "step" in values else ():
            values[name] = torch.full_like(ref.param.detach(), torch.nan, dtype=torch.float32)
        if training_weights and ref.param in training_weights:
            values[TRAINING_WEIGHT] = shards.wrapped_like(training_weights[ref.param], ref.param)
        elif group.evaluates and is_resharded:  # so that a checkpoint from after `eval()` has a tensor to load into
            values[TRAINING_WEIGHT] = ref.param.detach().clone()
        elif group.evaluates:
            values.pop(TRAINING_WEIGHT, None)  # see `placeholders`
        if values.keys() != entry.keys() or any(values[key] is not entry[key] for key in entry):
            packed["state"][ref.position] = values  # otherwise, as in torch, it is the live dict
    for options in packed["param_groups"]:
        options[FORMAT_KEY] = _FORMAT_WHILE_SWAPPED if training_weights else FORMAT
        options["state_dtype"] = str(options["state_dtype"])  # torch cannot gather a state dict that holds a dtype


def _is_only_primed(ref: ParamRef, masters: Masters) -> bool:
    """Whether it has taken no step but that with a learning rate of 0, by which a loader gets state to load into."""
    group, values = masters.spec_of(ref.group).of(ref.param), masters.state[ref.param]
    slots = [ref.shard_of(name, values[name]) for name in group.format.from_weight if values.get(name) is not None]
    if not slots or float(values.get("step", 0)) > 1:
        return not slots
    master = master_bits.read(ref, values)
    return all(torch.equal(or_else(slot, master), master) for slot in slots)


def pickled(state: States) -> dict[str, Any]:
    """As plain data, with what `unpickled` takes."""
    pending = [param for param, entry in state.items() if getattr(entry, "has_pending_master", False)]
    entries = {p: formats.without_aliases(entry, p) if isinstance(entry, dict) else entry for p, entry in state.items()}
    return {"state": entries, "_pending_masters": pending}


def unpickled(entries: Mapping[torch.Tensor, Values], pending: Collection[torch.Tensor] | None) -> State:
    """Without `pending` it is from an earlier release, where an average meant nothing until a step had counted."""
    state = State(dict, {param: _live_entry(values, param) for param, values in entries.items()})
    for entry in state.values() if pending is None else ():
        if averages.SLOT.name in entry and not float(entry.get("step", 1)):
            del entry[averages.SLOT.name]
    for param in pending or ():
        state[param].has_pending_master = True
    return state


def _live_entry(values: Values, param: torch.Tensor) -> ParamState:
    entry = ParamState()
    entry.update(formats.with_aliases(dict(values), param, entry)[0])
    return entry


def plain(value: Any) -> Any:
    """An option without the types of NumPy and of config libraries, which `torch.load` refuses by default."""
    if type(value) in (bool, int, float, str, type(None)):
        return value
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return value


def through_pre_hooks(optimizer: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    checkpoint = checkpoint.copy()
    for hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        checkpoint = checkpoint if (edited := hook(optimizer, checkpoint)) is None else edited
    return checkpoint


def saved_keys(groups: list[Group], checkpoint: dict[str, Any]) -> list[Any]:
    """For each position in the optimizer's groups, its key in the checkpoint's state."""
    if not isinstance(checkpoint.get("state"), dict) or "param_groups" not in checkpoint:
        raise ValueError("the checkpoint lacks 'state' or 'param_groups'; pass an optimizer's state_dict()")
    saved = checkpoint["param_groups"]
    sizes, saved_sizes = ([len(group.get("params", ())) for group in each] for each in (groups, saved))
    if sizes != saved_sizes:
        raise ValueError(
            f"the checkpoint's parameter groups have sizes {saved_sizes}, but this optimizer's have {sizes}; "
            "build it with the same groups"
        )
    return [_as_number(key) for group in saved for key in group["params"]]


def _as_number(value: Any, keeps_floats: bool = False) -> Any:
    """Undoes a tool that has made a tensor of every number in a checkpoint."""
    if type(value) in (list, tuple):
        return type(value)(_as_number(each, keeps_floats) for each in value)
    is_number = isinstance(value, torch.Tensor) and value.numel() == 1
    return value.item() if is_number and not (keeps_floats and value.is_floating_point()) else value


def merge_groups(
    groups: list[Group],
    checkpoint: dict[str, Any],
    required: tuple[str, ...],
    foreign: tuple[str, ...],
    defaults: Group,
    hyperparameters: Collection[str],
) -> list[Group]:
    """The checkpoint's groups, checked against the optimizer's and completed from `defaults`, else from them."""
    saved_keys(groups, checkpoint)
    merged = []
    for mine, theirs in zip(groups, checkpoint["param_groups"], strict=True):
        check_format(theirs.get(FORMAT_KEY, 0), _FORMAT_WHILE_SWAPPED)
        if odd := [f"no {key!r}" for key in required if key not in theirs] + [repr(k) for k in foreign if k in theirs]:
            raise ValueError(
                f"the checkpoint has {odd[0]}, so it is from another kind of optimizer; "
                "load it into the kind that saved it"
            )
        names, saved_names = list(mine.get("param_names", ())), list(theirs.get("param_names", ()))
        known = set(saved_names)
        for name, saved_name in zip(names, saved_names, strict=False):
            if name != saved_name and name in known and saved_name in names:
                raise ValueError(
                    f"the checkpoint has parameter {saved_name!r} where this optimizer has {name!r}; "
                    "list the parameters in the order in which they were saved"
                )
        theirs = copy.deepcopy(theirs)
        theirs |= {key: _as_number(theirs[key], key in hyperparameters) for key in theirs.keys() & {*mine, "ema_decay"}}
        kept = {key: mine[key] for key in ("params", *_KEPT_OPTIONS) if key in mine}
        merged.append({**mine, **defaults, **theirs, **kept})
    return merged


def read_state(
    groups: list[Group], current: States, checkpoint: dict[str, Any], specs: list[GroupSpec]
) -> tuple[State, Weights]:
    """A new `optimizer.state` with a copy of the checkpoint's, and the training weights if it holds those.

    The tensors in use now, handed back, are not copied.
    """
    keys, entries = saved_keys(groups, checkpoint), checkpoint["state"]
    if unknown := entries.keys() - set(keys):
        raise ValueError(
            f"the checkpoint has state for {next(iter(unknown))!r}, which none of its groups lists; "
            "pass an optimizer's state_dict() unchanged"
        )
    version = max(int(group.get(FORMAT_KEY, 0)) for group in checkpoint["param_groups"])
    loaded, training_weights, wanted, olds, copied = State(dict), {}, [], [], []
    for ref in param_refs(groups):
        param, group, now = ref.param, specs[ref.group].of(ref.param), current.get(ref.param, {})
        given = entries.get(keys[ref.position], {})
        gaps = {
            key for key, value in given.items() if value is None or (is_gap(value) and torch.is_tensor(now.get(key)))
        }
        saved = formats.without_aliases({key: value for key, value in given.items() if key not in gaps}, param)
        if version == _FORMAT_WHILE_SWAPPED and TRAINING_WEIGHT in saved:
            training_weights[param] = ref.shard_of(TRAINING_WEIGHT, saved.pop(TRAINING_WEIGHT)).detach().clone()
        elif group.evaluates:
            saved.pop(TRAINING_WEIGHT, None)  # see `export`
        has_stepped = "step" in saved or any(formats.has_slot(saved, key) for key in _of_rule(group))
        if torch.nn.parameter.is_lazy(param) or (saved and not has_stepped and (version or not param.requires_grad)):
            # It has no shape yet, or only keys that are not the rule's. Its first step checks what it needs.
            loaded.update({param: ParamState(copy.deepcopy(saved))} if saved else {})
            continue
        if saved:
            _complete(ref, saved, group, now)
        # A checkpoint that says nothing of masters leaves them as they are, so that they may be loaded first.
        kept = master_bits.key_in(now, param.dtype, param.shape)
        if kept and (saved or not version) and not saved.keys() & master_bits.FIELDS.keys():
            saved[kept] = now[kept]
        if saved:
            # A master keeps its format until the next step: converting needs the weight, which may load later.
            spec = state_spec(ref, group, [key for key in master_bits.FIELDS if key in saved])
            known = {*spec.fields, *group.format.names}
            wanted.append(spec)
            olds.append({key: value if key in known else copy.deepcopy(value) for key, value in saved.items()})
            copied.append([key for key in spec.fields if key not in saved or saved[key] is not now.get(key)])
    for spec, values in zip(wanted, reallocate(wanted, olds, copied), strict=True):
        loaded[spec.ref.param] = entry = _live_entry(placeholders(spec.group) | values, spec.ref.param)
        if spec.ref.param.dtype == torch.float32 and entry.keys() & master_bits.FIELDS.keys():
            entry.has_pending_master = True
    if version == _FORMAT_WHILE_SWAPPED and not training_weights:
        if specs[0].evaluates:
            raise ValueError(
                "the checkpoint was saved after eval() or within ema_weights(), and its loader has left out the "
                f"optimizer's '{TRAINING_WEIGHT}'; load it whole, or save after train()"
            )
        warnings.warn(
            "this checkpoint was saved within ema_weights(), and the loader has left out the optimizer's "
            f"'{TRAINING_WEIGHT}'. Training would go on from the averages. Save outside that block; to load this one "
            "whole, call get_state_dict once outside it and then, for dcp.load, within it",
            stacklevel=2,
        )
    return loaded, training_weights


def is_gap(value: Any) -> bool:
    """What torch gives for a key that the live state has, and a flattened checkpoint lacks."""
    return isinstance(value, dict) and not value


def _of_rule(group: GroupSpec) -> list[str]:
    """The slots that a checkpoint of a parameter that has stepped can be expected to hold."""
    return [*group.lazy_buffers, *(name for name in group.format.names if name not in group.format.from_weight)]


def _complete(ref: ParamRef, saved: Values, group: GroupSpec, now: Values) -> None:
    if ref.param.is_meta:
        raise ValueError(f"{ref.name} is on the meta device; give it memory before loading its state")
    if "remainder" in saved:
        saved["remainder"] = master_bits.narrowed("remainder", saved["remainder"])
    for key, field in master_bits.FIELDS.items():
        if key in saved and getattr(saved[key], "dtype", None) != field.dtype:
            del saved[key]  # cast on its way through a torch optimizer, which did not keep it up to date
    if any(formats.has_slot(saved, key) for key in group.lazy_buffers):
        saved.setdefault("step", 1.0)
    absent = [key for key in ("step", *_of_rule(group)) if not formats.has_slot(saved, key)]
    if missing := [key for key in absent if key not in group.lazy_buffers]:
        raise ValueError(f"the checkpoint has no {missing[0]!r} for {ref.name}; load a complete checkpoint")
    if set(absent) & set(group.format.names):
        saved["step"] = 0.0
    if not isinstance(saved["step"], int | float):
        ref.check_state("step", saved["step"], torch.Size())
    for key in saved.keys() & {*group.format.names, *master_bits.FIELDS}:
        stored = group.format.fields.get(key)  # None for a master, and for an 8-bit moment that was saved by value
        if not stored or not stored.shape:
            ref.summed(stored.dims if stored else ()).check_state(key, saved[key])
        elif not isinstance(saved[key], int | float):
            ref.check_state(key, saved[key], stored.shape(ref.weight.shape))
    for key in saved.keys() & group.format.from_weight:
        # Earlier releases saved a copy of the weight here until a step had counted, and then ignored it.
        if not absent and saved[key] is not now.get(key) and not float(saved["step"]):
            del saved[key]
