"""Checkpoints that other tools have written: whose they are, and how they read in mpt's terms.

A checkpoint does not name its optimizer, so each group is recognised by its keys. `_SOURCES` has a row for each tool.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from mpt.engine import newton_schulz
from mpt.engine.distributed import shards
from mpt.optim.groups import Group, param_refs
from mpt.optim.state.checkpoint import FORMAT_KEY, saved_keys
from mpt.optim.state.formats import Values

# What schedulers and trainers commonly add to a group
_TRAINERS_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "lr_scale", "name", "param_names"}


class _Saved(NamedTuple):
    """One group of the checkpoint. Its dicts are copies, which a row edits in place."""

    options: Group
    states: dict[torch.Tensor, Values]  # of the parameters that have any
    mine: Group  # the group that it is loaded into
    loader: Any  # the optimizer
    author: str = ""

    def refuse(self, problem: str) -> NoReturn:
        raise ValueError(f"the checkpoint seems to be from {self.author}, {problem}")

    def warn(self, problem: str) -> None:
        warnings.warn(f"the checkpoint seems to be from {self.author}, {problem}", stacklevel=2)

    def require(self, **needed: Any) -> None:
        """Uses up options that mpt lacks. Each must have the value at which the two rules are the same."""
        for key in sorted(needed.keys() & self.options.keys() - self.loader.defaults.keys()):
            value, is_idle = self.options.pop(key), "decay" in key and not self.options.get("weight_decay")
            if value != needed[key] and not is_idle:
                self.lacks(key, value, needed[key])

    def lacks(self, key: str, value: Any, needed: Any) -> NoReturn:
        self.refuse(
            f"with {key}={value!r}, which mpt's rule lacks; wrap that optimizer in mpt.MasterOptimizer, "
            f"or set {key}={needed!r} in the checkpoint's groups to go on without it"
        )

    def warn_of_other_keys(self) -> None:
        """For a layout so plain that another rule may have it too, and differ only by an option."""
        if unknown := sorted(self.options.keys() - self.mine.keys() - _TRAINERS_KEYS):
            self.warn(f"but also has {unknown}, which mpt ignores; make sure that the rule is the same")

    def share(self, **values: Any) -> None:
        """Gives every parameter the state that the tool keeps for the group, or not at all."""
        for state in self.states.values():
            state.update(values | state)


# bitsandbytes


def _bitsandbytes(saved: _Saved, *moments: str, **options: Any) -> None:
    """Its moments are `state1` and `state2`. In 8 bits each is an index into `qmap`, times its block's `absmax`."""
    for state in saved.states.values():
        if state.pop("gnorm_vec", None) is not None:  # of older versions
            saved.warn("with percentile_clipping, which mpt lacks; clip with max_grad_norm instead")
        for number, name in enumerate(moments, 1):
            values, book, scales = (state.pop(f"{key}{number}", None) for key in ("state", "qmap", "absmax"))
            if values is not None and not values.is_contiguous():
                saved.refuse(
                    "whose kernels differ in how they order the state of a parameter that is not contiguous, as "
                    "with channels_last; delete such parameters' state from the checkpoint to start them afresh"
                )
            if values is not None and values.dtype == torch.uint8:
                counts = {-(-values.numel() // size): size for size in (2048, 256)}  # older versions have 2048
                if book is None or scales is None or scales.numel() not in counts:
                    saved.refuse("but lacks the code book or a scale for each block; load a complete, blockwise one")
                scales = scales.float().repeat_interleave(counts[scales.numel()])[: values.numel()]
                values = book.to(scales)[values.int()] * scales.view(values.shape)
            state[name] = values
    for key in ("alpha", "t_alpha", "t_beta3"):  # AdEMAMix's, which its Adam saves too
        saved.options.pop(key, None)
    saved.options.update(options)


def _bitsandbytes_adam(saved: _Saved) -> None:
    """Its Adam decouples the decay just as its AdamW does."""
    _bitsandbytes(saved, "exp_avg", "exp_avg_sq", decoupled_weight_decay=True)


def _bitsandbytes_rmsprop(saved: _Saved) -> None:
    """Its `betas` are alpha and a momentum that it ignores."""
    _bitsandbytes(saved, "square_avg", alpha=saved.options.pop("betas")[0], momentum=0)


def _bitsandbytes_sgd(saved: _Saved) -> None:
    """Its `betas` are the momentum and a dampening that it ignores."""
    del saved.options["eps"]
    _bitsandbytes(saved, "momentum_buffer", momentum=saved.options.pop("betas")[0], dampening=0)


def _bitsandbytes_lion(saved: _Saved) -> None:
    del saved.options["eps"]
    if saved.options["betas"][1] < saved.options["betas"][0]:
        saved.warn("but its SGD with dampening saves the same keys and such betas; make sure that it is Lion's")
    _bitsandbytes(saved, "exp_avg")


# Muon

_TIMM_COEFFICIENTS = {
    "original": [newton_schulz.COEFFICIENTS],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}


def _timm_muon(saved: _Saved) -> None:
    """It chooses between Muon and AdamW for each parameter, where mpt does for each group."""
    options = saved.options
    choices = {bool(state.pop("use_muon", True)) for state in saved.states.values()} or {saved.mine["use_muon"]}
    if len(choices) > 1:
        saved.refuse(
            "with Muon and AdamW in one group; split that group by the 'use_muon' in each parameter's state, "
            "in the checkpoint and in this optimizer"
        )
    options["use_muon"] = choices.pop()
    if not options["use_muon"]:
        if options["nesterov"]:  # which makes it NAdamW
            saved.lacks("nesterov", True, False)
        saved.require(fallback_lr_scale=1.0, adamw_lr=options["lr"])
        options.update(ns_coefficients=newton_schulz.COEFFICIENTS, ns_steps=newton_schulz.STEPS, adjust_lr_fn=None)
        return
    saved.require(algo="muon", scale_eps=False, safety_factor=1.0)
    if any(param.ndim > 2 for param in saved.mine["params"]):
        saved.require(conv_mode="flatten")
        options["matrices"] = "flatten"
    if not options["adjust_lr_fn"]:  # no gain at all, whereas mpt's None is "original"
        saved.lacks("adjust_lr_fn", options["adjust_lr_fn"], "original")
    options["adjust_lr_fn"] = options["adjust_lr_fn"].replace("rms_to_rms", "spectral_unclamped")
    triples = options["ns_coefficients"]
    if isinstance(triples, str) and not (triples := _TIMM_COEFFICIENTS.get(triples)):
        saved.refuse("with a preset as ns_coefficients that mpt lacks; put its triples in the checkpoint's groups")
    if count := newton_schulz.count_of_triples(triples):  # the last is repeated
        options["ns_coefficients"] = [triples[min(step, count - 1)] for step in range(options["ns_steps"])]


def _reference_muon(saved: _Saved) -> None:
    """It saves none of the iteration's options, since they are constants."""
    for param, state in saved.states.items():
        if state["momentum_buffer"].shape != (shape := param.shape):
            saved.refuse("whose distributed classes sort a group by shape, in reverse; list the parameters that way")
        if len(shape) > 2 and saved.mine["matrices"] != (matrices := "flatten" if len(shape) == 4 else "batch"):
            saved.refuse(f"which takes shape {tuple(shape)} as matrices={matrices!r}; say so in that group")
        if len(shape) == 4 and (shape[0] > math.prod(shape[1:]) or shape[2] > shape[3]):
            saved.warn(f"which may scale lr for shape {tuple(shape)} by its last two sizes; mpt takes the matrix's")
    if 0 < len(saved.states) < len(saved.mine["params"]):
        saved.warn(
            "whose ranks each save the momentum of only some parameters; the others start afresh, unless you merge "
            "the 'state' of all ranks"
        )
    saved.warn_of_other_keys()
    saved.options.update(use_muon=True, nesterov=True, adjust_lr_fn=None, eps=newton_schulz.EPS)
    saved.options.update(ns_coefficients=newton_schulz.COEFFICIENTS, ns_steps=newton_schulz.STEPS)


def _reference_muons_adam(saved: _Saved) -> None:
    """mpt's AdamW groups hold Muon's options too."""
    saved.options.update({key: saved.mine[key] for key in ("momentum", "ns_steps") if key in saved.mine})


# The others


def _apex_adam(saved: _Saved) -> None:
    """It does not save `adam_w_mode`, so the loader's kind of decay holds."""
    saved.require(bias_correction=True)
    saved.share(step=saved.options.pop("step", None))
    saved.warn_of_other_keys()
    saved.options["decoupled_weight_decay"] = is_decoupled = saved.mine["decoupled_weight_decay"]
    if saved.options.get("weight_decay") and not is_decoupled:
        saved.warn("which decouples the decay by default; use mpt.AdamW unless it ran with adam_w_mode=False")


def _lamb(saved: _Saved) -> None:
    """apex does not save `use_nvlamb`, its name for `always_adapt`."""
    saved.require(bias_correction=True, grad_averaging=True, trust_clip=False, decoupled_decay=False, caution=False)
    saved.share(step=saved.options.pop("step", None))
    saved.options.setdefault("always_adapt", saved.mine["always_adapt"])
    if (limit := saved.options.pop("max_grad_norm")) and limit != saved.loader.max_grad_norm:
        saved.warn(f"which clipped at max_grad_norm={limit}; pass that to this optimizer to clip as it did")


def _lion(saved: _Saved) -> None:
    """The rule needs no count of steps, and these tools keep none."""
    saved.require(caution=False, corrected_weight_decay=False)  # timm
    saved.require(cautious_factor=1.0, cautious_wd=False)  # lion-pytorch
    saved.require(cautious=False, weight_decouple=True, fixed_decay=False, adanorm=False)  # pytorch_optimizer
    saved.share(step=saved.options.pop("step", 1))
    for key in ("foreach", "max_lr_snapshot"):
        saved.options.pop(key, None)
    saved.warn_of_other_keys()


def _timm_adamw(saved: _Saved) -> None:
    saved.require(caution=False, corrected_weight_decay=False, clipping_threshold=None)
    saved.options["decoupled_weight_decay"] = True


def _sgdw(saved: _Saved) -> None:
    """Without momentum, decoupled decay is the same as SGD's."""
    saved.require(caution=False, corrected_weight_decay=False)
    if saved.options.get("momentum") and saved.options.get("weight_decay") and saved.options.get("weight_decouple", 1):
        saved.refuse("whose weight_decay bypasses the momentum; wrap that optimizer in mpt.MasterOptimizer")


def _torch_adam(saved: _Saved) -> None:
    is_l2 = saved.options.get("weight_decay") and not saved.options.get("decoupled_weight_decay", True)
    if is_l2 and saved.loader._fixed_options.get("decoupled_weight_decay"):
        saved.warn("with decoupled_weight_decay=False, which AdamW overrides; use mpt.Adam to keep the L2 decay")


def _unknown_adam(saved: _Saved) -> None:
    saved.require(correct_bias=True)  # transformers
    if "step" not in saved.options:  # or else `_foreign_options` refuses it
        saved.warn("since it lacks 'amsgrad'; make sure that its rule was Adam's, and not that of RAdam, for example")


def _schedule_free(saved: _Saved) -> None:
    saved.require(decay_at_z=False)
    step, lr_max, weight_sum, _ = (saved.options.pop(k, None) for k in ("k", "lr_max", "weight_sum", "scheduled_lr"))
    saved.share(step=step, lr_max=lr_max, weight_sum=weight_sum)


def _prodigy(saved: _Saved) -> None:
    """It keeps `s` and `p0` flat, one zero for a `p0` of zeros, and no `exp_avg` if the first beta is 0."""
    if not saved.options["betas"][0]:
        saved.share(exp_avg=torch.zeros(()))
    for param, state in saved.states.items():
        for key in ("exp_avg", "s", "p0"):
            if getattr(state.get(key), "shape", None) in ((), (param.numel(),)):
                state[key] = state[key].expand(param.numel()).reshape(param.shape)


class _Source(NamedTuple):
    name: str
    marks: str  # keys that the group or its state has, and after a "-" those that neither has
    into: str = ""  # the optimizer of mpt's that has its rule, if any
    adapt: Callable[[_Saved], None] = lambda saved: None
    only: str = ""  # if given, the state has no other keys
    when: Callable[[Group], Any] = lambda options: True

    def matches(self, options: Group, state_keys: set[str]) -> bool:
        keys = {*options, *state_keys}
        is_marked = all(mark[1:] not in keys if mark[0] == "-" else mark in keys for mark in self.marks.split())
        return is_marked and (not self.only or state_keys <= set(self.only.split())) and bool(self.when(options))


_ADAM = "step exp_avg exp_avg_sq max_exp_avg_sq"
_BNB = "state1 betas eps"
_PLAIN_MOMENTUM = "momentum weight_decay -nesterov -dampening -eps -step"
# The first row that matches counts. A group that matches none is taken as the loader's own kind, if it has those keys.
_SOURCES = (
    _Source("bitsandbytes' LAMB or LARS", f"{_BNB} unorm_vec"),
    _Source("bitsandbytes' AdEMAMix", _BNB, when=lambda options: len(options["betas"]) > 2),
    _Source("bitsandbytes' Adam or AdamW", f"{_BNB} state2", "Adam", _bitsandbytes_adam),
    _Source("bitsandbytes' Adagrad", _BNB, when=lambda options: not any(options["betas"])),
    _Source("bitsandbytes' RMSprop", _BNB, "RMSprop", _bitsandbytes_rmsprop, when=lambda options: options["eps"]),
    _Source("bitsandbytes' Lion", _BNB, "Lion", _bitsandbytes_lion, when=lambda options: options["betas"][1]),
    _Source("bitsandbytes' SGD", _BNB, "SGD", _bitsandbytes_sgd),
    _Source("schedulefree's AdamW", "weight_lr_power betas warmup_steps", "AdamWScheduleFree", _schedule_free),
    _Source("prodigyopt's Prodigy", "d_numerator d0 betas", "Prodigy", _prodigy),
    _Source("DeepSpeed's FusedLamb", "max_coeff min_coeff"),
    _Source("timm's Lamb or apex's FusedLAMB", "bias_correction grad_averaging max_grad_norm", "Lamb", _lamb, _ADAM),
    _Source("NovoGrad", "grad_averaging betas -max_grad_norm"),
    _Source("apex's FusedAdam", "bias_correction betas eps -amsgrad", "Adam", _apex_adam, _ADAM),
    _Source("timm's Muon", "conv_mode ns_steps ns_coefficients nesterov adjust_lr_fn", "Muon", _timm_muon),
    _Source("AdaBelief", "exp_avg_var"),
    _Source("Adamax", "exp_inf"),
    _Source("AdaHessian", "hessian_power"),
    _Source("AdamP or SGDP", "delta wd_ratio"),
    _Source("Adan", "no_prox"),
    _Source("ADOPT", "clip_exp"),
    _Source("LaProp", "exp_avg_lr_1"),
    _Source("LARS", "trust_coeff"),
    _Source("LARS", "trust_coefficient"),
    _Source("MARS", "mars_type"),
    _Source("torch's NAdam", "momentum_decay betas -amsgrad"),
    _Source("timm's NAdam", "schedule_decay betas -amsgrad"),
    _Source("timm's or transformers' Adafactor", "relative_step clip_threshold"),
    _Source("timm's RMSpropTF", "lr_in_momentum"),
    _Source("timm's SGDW", "caution dampening", "SGD", _sgdw),
    _Source("pytorch_optimizer's SGDW", "weight_decouple dampening nesterov", "SGD", _sgdw),
    _Source("timm's AdamW", "caution amsgrad -fused", "Adam", _timm_adamw),
    _Source("timm's NAdamW", "caution betas eps -amsgrad"),
    _Source("torch's RAdam", "decoupled_weight_decay betas eps foreach -amsgrad -fused"),
    _Source("torch's SparseAdam", "maximize betas eps -weight_decay"),
    _Source("torch's SGD", "dampening nesterov", "SGD", only="momentum_buffer"),
    _Source("torch's RMSprop", "alpha centered square_avg", "RMSprop"),
    _Source("torch's Adafactor", "beta2_decay d", "Adafactor"),
    _Source("torch's Muon", "ns_steps ns_coefficients -betas", "Muon", only="momentum_buffer"),
    _Source("torch's or torchao's Adam or AdamW", "amsgrad betas eps", "Adam", _torch_adam, _ADAM),
    _Source("the reference Muon", "use_muon betas eps -ns_steps", "Muon", _reference_muons_adam, _ADAM),
    _Source("the reference Muon", _PLAIN_MOMENTUM, "Muon", _reference_muon, "momentum_buffer"),
    _Source("timm's or lion-pytorch's Lion", "betas -eps", "Lion", _lion, "exp_avg"),
    _Source("an unknown relative of Adam", "betas eps step exp_avg exp_avg_sq -amsgrad -fused", "Adam", _unknown_adam),
)


def _sharded_like(shard: torch.Tensor, model: Any) -> Any:
    return type(model).from_local(shard, model.device_mesh, model.placements, shape=model.shape, stride=model.stride())


def _unpacked(state: Values) -> Values:
    """A copy without the dict in which bitsandbytes wraps its tensors, and with torchao's tensors dequantized."""
    state = dict(state)
    state |= state.pop("__bnb_optimizer_quant_state__", {})
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and type(local := shards.local(value)).__module__.startswith("torchao."):
            state[key] = local.dequantize()
            if shards.is_distributed(value):  # `shards.wrapped_like` takes an operation that torchao lacks
                state[key] = _sharded_like(state[key], value)
    return state


def translated(loader: Any, groups: list[Group], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint in mpt's terms, for the loader's `groups`. Raises if it seems to be of another rule."""
    keys, entries = saved_keys(groups, checkpoint), dict(checkpoint["state"])
    saved_groups = list(map(dict, checkpoint["param_groups"]))
    states: list[dict[torch.Tensor, Values]] = [{} for _ in groups]
    for ref in param_refs(groups):
        if entries.get(key := keys[ref.position]) and FORMAT_KEY not in saved_groups[ref.group]:
            entries[key] = states[ref.group][ref.param] = _unpacked(entries[key])
    kinds = {base.__name__ for base in type(loader).__mro__ if base.__module__.startswith("mpt.")}
    for saved in (_Saved(*each, loader) for each in zip(saved_groups, states, groups, strict=True)):
        state_keys = {key for state in saved.states.values() for key in state}
        source = next((source for source in _SOURCES if source.matches(saved.options, state_keys)), None)
        if source is None or FORMAT_KEY in saved.options:
            continue
        saved = saved._replace(author=source.name)
        if source.into in kinds:
            source.adapt(saved)
        elif str(getattr(loader.rule, "__module__", "")).startswith("mpt."):  # a user's rule may be that very one
            remedy = f"load it into mpt.{source.into}" if source.into else "wrap that in mpt.MasterOptimizer"
            saved.refuse(f"another kind of optimizer; {remedy}, or start this optimizer afresh")
    return {**checkpoint, "state": entries, "param_groups": saved_groups}
