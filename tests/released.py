"""Runs that the releases and today's code all make, through the public interface alone.

tests/data/make.py records what a release gives, and test_release.py compares.
"""

import argparse
import dataclasses
import enum
import hashlib
import inspect
import json
import math
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import mpt
from tests.scenario import values

DATA = Path(__file__).parent / "data"
FP32, BF16, FP16, INT8 = torch.float32, torch.bfloat16, torch.float16, torch.int8
SHAPES = {"weight": (5, 3), "bias": (5,)}
CLIP = {"max_grad_norm": 1.0}


def recorded(release, name):
    return json.loads((DATA / f"release-{release}" / f"{name}.json").read_text("utf-8"))


def filled(shape, seed, dtype, device="cpu"):
    return values(math.prod(shape), seed, dtype, device).reshape(shape)


def plain(value):
    """As JSON gives it back. A tensor becomes its dtype, its shape and a digest of its bits."""
    if isinstance(value, torch.Tensor):
        whole = (value.full_tensor() if isinstance(value, DTensor) else value).detach().cpu()
        digest = hashlib.sha256(whole.reshape(-1).view(torch.uint8).numpy().tobytes()).hexdigest()
        return f"{whole.dtype} {list(whole.shape)} {digest[:16]}"
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value if value is None or isinstance(value, str | int | float) else repr(value)


def parameters_of(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def step(opt, seed, overflow=False, measure=False):
    """Without `measure` the norm is given, since the back ends' own norms may differ in the last bit."""
    params = parameters_of(opt)
    for p in params:
        p.grad = filled(p.shape, seed, p.dtype, p.device)
    if overflow:
        params[-1].grad[0] = math.inf
    opt.step(grad_norm=None if measure or overflow else torch.tensor(3.0 * seed, device=params[0].device))
    opt.zero_grad()


# Objects to pickle


def named(dtype, seed=0):
    return {name: filled(shape, seed, dtype) for name, shape in SHAPES.items()}


def optimizer(kind, dtype, overflows, **options):
    """It has taken one step for each of `overflows`."""
    opt = kind([(name, nn.Parameter(value)) for name, value in named(dtype).items()], lr=0.01, **options)
    for seed, overflow in enumerate(overflows, 1):
        step(opt, seed, overflow)
    return opt


def update(scaler, overflows):
    p = nn.Parameter(torch.ones(2))
    opt = mpt.SGD([p])
    for overflow in overflows:
        opt.zero_grad()
        scaler.scale(p.sum() * (math.inf if overflow else 1.0)).backward()
        scaler.step(opt)
        scaler.update()
    return scaler


def descend(context, overflows):
    for seed, overflow in enumerate(overflows, 1):
        grads = named(context.config.dtype, seed)
        if overflow:
            grads["bias"][0] = math.inf
        context.step(grads, 0.5)
    return context


def used_context(overflows=(False, True, False), **options):
    context = mpt.MixedPrecisionContext(mpt.MixedPrecisionConfig(init_scale=8.0, growth_interval=3), **options)
    context.initialize(named(FP32))
    for name in SHAPES:
        context.get_working_weights(name).requires_grad_()
    return descend(context, overflows)


def muon(overflows, **options):
    """With no steps of Newton-Schulz, whose products round differently from one CPU to the next."""
    weight, bias = (nn.Parameter(value) for value in named(BF16).values())
    opt = mpt.Muon([{"params": [weight]}, {"params": [bias], "use_muon": False}], lr=0.01, ns_steps=0, **options)
    for seed, overflow in enumerate(overflows, 1):
        step(opt, seed, overflow)
    return opt


def around_sgd(params, **options):
    """Its arithmetic is exact on every CPU, with or without a fused multiply-add."""
    return mpt.MasterOptimizer(torch.optim.SGD, params, **options | {"lr": 2.0**-10, "momentum": 0.5})


# Each is a function of the steps that it has taken, so that one with no steps can load its checkpoint.
TRAINED = {
    "eight-bit": partial(optimizer, mpt.AdamW, BF16, state_dtype=INT8, **CLIP),
    "eight-bit-sgd": partial(optimizer, mpt.SGD, FP32, momentum=0.9, state_dtype=INT8),
    "average": partial(optimizer, mpt.AdamW, FP16, ema_decay=0.75, **CLIP),
    "muon": partial(muon, **CLIP),
    "master-optimizer": partial(optimizer, around_sgd, BF16, skip_grad_norm=1e3, **CLIP),
    "context-adamw": partial(used_context, optimizer=mpt.AdamW, weight_decay={"bias": 0.0}, ema_decay=0.5),
}
# Formats that were unsound for this state. They load with the same values, and go on in a wider format.
WIDENED = {
    "eight-bit-muon": partial(muon, state_dtype=INT8),
    "eight-bit-amsgrad": partial(optimizer, mpt.AdamW, BF16, state_dtype=INT8, amsgrad=True),
}
OVERFLOWS = [False, True, False]


def over_all_sizes(kind, **options):
    """Its 8-bit blocks lie all over fp32's range, and each spans up to four decades."""
    p, at = nn.Parameter(torch.zeros(2000)), torch.arange(2000)
    p.grad = filled(p.shape, 1, FP32) * 2.0 ** (at // 18 - 55 + at % (1 + at // 32 % 14))
    return kind([p], skip_nonfinite=False, **options)


CODED = {"adam": partial(over_all_sizes, mpt.Adam), "sgd": partial(over_all_sizes, mpt.SGD, momentum=0.9)}

_FIRST_OBJECTS = {
    "adamw": lambda: optimizer(mpt.AdamW, BF16, [False, True, False], max_grad_norm=0.5, weight_decay=0.1),
    "sgd": lambda: optimizer(mpt.SGD, FP16, [False, False], momentum=0.9, dampening=0.25),
    "lion": lambda: optimizer(mpt.Lion, FP32, [False, False], skip_nonfinite=False, clip_value=0.5),
    "unstepped": lambda: optimizer(mpt.Adam, BF16, [], max_grad_norm=2.0, amsgrad=True, master="fp32"),
    "scaler": lambda: update(
        mpt.LossScaler(init_scale=64.0, growth_interval=2, hysteresis=2, max_scale=256.0), [False, False, False, True]
    ),
    "context": used_context,
    "uninitialized": lambda: mpt.MixedPrecisionContext(mpt.MixedPrecisionConfig.for_bf16()),
    "flat": lambda: mpt.FlatBuffer(named(BF16)),
    "configs": lambda: [
        mpt.MixedPrecisionConfig.conservative(),
        mpt.PrecisionConfig(BF16, FP16, allow_override=False),
        mpt.PrecisionPolicy.MEMORY_EFFICIENT,
    ],
}
OBJECTS = {"cac01a4": _FIRST_OBJECTS, "4f14ed8": {name: partial(make, OVERFLOWS) for name, make in TRAINED.items()}}
RELEASES = list(OBJECTS)


def facts(thing):
    """All that the public interface tells of one of `OBJECTS`."""
    if isinstance(thing, torch.optim.Optimizer):
        names = ("defaults", "max_grad_norm", "skip_nonfinite", "grad_norm", "step_skipped", "skipped_steps")
        params = parameters_of(thing)
        found = {"weights": params, "masters": list(map(thing.master_weights, params)), **thing.state_dict()}
        found["at fault"] = thing.nonfinite_parameters()
    elif isinstance(thing, mpt.LossScaler):
        names, found = ("total_updates", "skipped_updates"), thing.state_dict()
    elif isinstance(thing, mpt.MixedPrecisionContext):
        names = ("is_initialized", "parameter_names", "parameter_count")
        found = {"config": facts(thing.config), "scaler": facts(thing.loss_scaler)}
        found |= thing.state_dict() if thing.is_initialized else {}
        for name in thing.parameter_names:
            master, working = thing.get_master_weights(name), thing.get_working_weights(name)
            found[name] = [master, working, master.requires_grad, working.requires_grad]
    elif isinstance(thing, mpt.FlatBuffer):
        names, found = ("flat",), dict(thing)
    elif isinstance(thing, list):
        names, found = (), {str(index): facts(each) for index, each in enumerate(thing)}
    elif isinstance(thing, enum.Enum):
        names, found = ("name", "value"), {}
    else:
        names, found = (), dataclasses.asdict(thing)
    return plain({"class": type(thing).__name__, **{name: getattr(thing, name) for name in names}, **found})


def continued(thing):
    """The facts after some more use."""
    if isinstance(thing, torch.optim.Optimizer):
        for seed, overflow in enumerate([False, thing.skip_nonfinite, False], 10):
            step(thing, seed, overflow)
    elif isinstance(thing, mpt.LossScaler):
        update(thing, [True, False, False, False])
    elif isinstance(thing, mpt.MixedPrecisionContext):
        if not thing.is_initialized:
            thing.initialize(named(FP32))
        descend(thing, [False, False, False])
    elif isinstance(thing, mpt.FlatBuffer):
        thing.flat.neg_()
    return facts(thing)


# A distributed checkpoint


# For each release, the checkpoints' folders and their optimizers.
SHARDED = {
    "cac01a4": {"sharded": mpt.AdamW},
    "4f14ed8": {
        "sharded": lambda params, **options: mpt.AdamW(params, ema_decay=0.75, **options),
        "sharded-eight-bit": lambda params, **options: mpt.AdamW(params, state_dtype=INT8, **options),
        "sharded-master-optimizer": around_sgd,
    },
}


def sharded(make, mesh=None):
    """On two ranks, the shards have three rows and two. Without a mesh, the tensors are plain."""
    model = nn.Linear(3, 5, dtype=BF16)
    model.load_state_dict(named(BF16))
    if mesh:
        fully_shard(model, mesh=mesh)
    return model, make(model.parameters(), lr=0.01, max_grad_norm=0.5)


def step_sharded(opt, seeds):
    for seed in seeds:
        for p in parameters_of(opt):
            grad = filled(p.shape, seed, p.dtype)
            if isinstance(p, DTensor):
                grad = distribute_tensor(grad, p.device_mesh, p.placements, src_data_rank=None)
            p.grad = grad
        opt.step(grad_norm=torch.tensor(3.0 * seed))
        opt.zero_grad()


def checkpoint_of(model, opt):
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, opt), strict=True))


# The bits of a step. Each row needs an update kernel of its own, so rows are dear.

ON_EVERY_BACK_END = {
    "adamw-bf16-split": (mpt.AdamW, BF16, CLIP),
    "amsgrad-fp16": (mpt.Adam, FP16, {"amsgrad": True, "weight_decay": 0.1, **CLIP}),
    "nesterov-fp32": (mpt.SGD, FP32, {"momentum": 0.9, "nesterov": True, **CLIP}),
    "lion-bf16-none": (mpt.Lion, BF16, {"weight_decay": 0.1, "master": "none", "clip_value": 0.5}),
}
ON_THE_CPU = {
    "adamw-bf16-split-measured": (mpt.AdamW, BF16, {**CLIP, "measure": True}),
    "adamw-bf16-split-unclipped": (mpt.AdamW, BF16, {"betas": (0.8, 0.95), "eps": 1e-3, "maximize": True}),
    "adamw-fp32": (mpt.AdamW, FP32, {"weight_decay": 0.1, **CLIP}),
    "adamw-fp16-none": (mpt.AdamW, FP16, {"master": "none", **CLIP}),
    "adamw-bf16-all-clips": (mpt.AdamW, BF16, {"clip_value": 0.5, "adaptive_clip": 0.01, **CLIP}),
    "adamw-amsgrad-bf16-full": (mpt.AdamW, BF16, {"amsgrad": True, "betas": (0.9, 0.3), "master": "fp32"}),
    "adam-fp32-value": (mpt.Adam, FP32, {"weight_decay": 0.1, "clip_value": 0.25}),
    "adam-bf16-none": (mpt.Adam, BF16, {"master": "none", "maximize": True, **CLIP}),
    "adam-decoupled-fp16": (mpt.Adam, FP16, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    "sgd-bf16-full": (mpt.SGD, BF16, {"master": "fp32", "maximize": True, **CLIP}),
    "sgd-fp32-adaptive": (mpt.SGD, FP32, {"weight_decay": 0.1, "adaptive_clip": 0.01, "adaptive_clip_eps": 0.5}),
    "sgd-fp16-none": (mpt.SGD, FP16, {"master": "none"}),
    "damped-fp16": (mpt.SGD, FP16, {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1, **CLIP}),
    "momentum-bf16-split-value": (mpt.SGD, BF16, {"momentum": 0.5, "clip_value": 0.5, **CLIP}),
    "lion-fp32-value": (mpt.Lion, FP32, {"betas": (0.95, 0.98), "clip_value": 0.5, **CLIP}),
    "lion-bf16-split": (mpt.Lion, BF16, {"weight_decay": 0.1, "maximize": True, **CLIP}),
    "lion-fp16-adaptive": (mpt.Lion, FP16, {"adaptive_clip": 0.01}),
}
SINCE_4F14ED8 = {
    "adamw-bf16-average": (mpt.AdamW, BF16, {"ema_decay": 0.9, **CLIP}),
    "adamw-bf16-eight-bit": (mpt.AdamW, BF16, {"state_dtype": INT8, **CLIP}),
    "adamw-bf16-lean-average": (mpt.AdamW, BF16, {"master": "none", "state_dtype": BF16, "ema_decay": 0.9}),
    "lamb-bf16": (mpt.Lamb, BF16, CLIP),
    "rmsprop-fp32": (mpt.RMSprop, FP32, {"momentum": 0.9, "centered": True}),
}
STEPS = ON_EVERY_BACK_END | ON_THE_CPU | SINCE_4F14ED8


def trained(name, device="cpu"):
    """The bits of all weights and state after three steps. The largest tensor spans two chunks."""
    kind, dtype, options = STEPS[name]
    options = dict(options)
    measure = options.pop("measure", False)
    params = [nn.Parameter(filled(shape, 0, dtype, device)) for shape in ((3,), (30, 50), (90, 100))]
    opt = kind(params, lr=0.01, **options)
    for seed in (1, 2, 3):
        step(opt, seed, measure=measure)
    stored = opt.state_dict()["state"]
    found = json.dumps(plain([[p, stored[k]] for k, p in enumerate(params)]), sort_keys=True)
    return hashlib.sha256(found.encode()).hexdigest()


# The interface


def signature(function):
    """Each parameter's name, kind and default."""
    listed = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)] for p in listed]


def members():
    """Every public name, with each class's own methods and properties, whichever of mpt's bases has them."""
    for name in mpt.__all__:
        thing = getattr(mpt, name)
        yield name, thing
        for owner in reversed(thing.__mro__) if inspect.isclass(thing) else ():
            for key in vars(owner) if owner.__module__.startswith("mpt.") else ():
                if not key.startswith("_") or key in ("__enter__", "__exit__", "__getitem__", "__iter__", "__len__"):
                    yield f"{name}.{key}", getattr(thing, key)


def signatures():
    """None stands for what is only read, such as a property or an enum."""
    return {
        name: signature(thing) if callable(thing) and not isinstance(thing, enum.EnumMeta) else None
        for name, thing in members()
    }


def flags():
    """For each command, its arguments by their flag, or by their place if they have none."""
    from mpt.cli import main

    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        main([])
    parser = parse.call_args.args[0]
    (commands,) = (action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    found = {}
    for command, own in {"mpt": parser, **commands}.items():
        arguments = found[command] = {}
        positional = [action for action in own._actions if not action.option_strings]
        for action in own._actions:
            for flag in action.option_strings or [f"argument {positional.index(action)}"]:
                arguments[flag] = {
                    "default": action.default,
                    "choices": action.choices and list(action.choices),
                    "nargs": action.nargs,
                    "required": action.required and action.nargs != "*",  # as Python 3.13 has it
                }
    return plain(found)
