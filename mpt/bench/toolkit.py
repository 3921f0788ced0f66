"""The gradient functions as timed cases, each beside its fastest peer, on gradients that do need clipping."""

import importlib
import math
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import mpt
from mpt.bench import timing
from mpt.bench.workloads import Problem
from mpt.kernels.tables import CHUNK
from mpt.reporting.errors import CheckFailed

# torch's norms drift on long tensors, and in 16 bits its factors have 8 bits. A missing clip is off by 2 or more.
_TOLERANCE = 0.1


class Inputs:
    """Parameters whose gradients `reset` fills afresh, and limits that those gradients exceed."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.params, self.values = problem, problem.weights(), problem.gradients()
        self.grads = [value.clone() for value in self.values]
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad
        self.max_value = problem.gradient_magnitude
        self.max_norm = problem.gradient_magnitude / 4  # below that of a single element
        self.ratio = problem.gradient_magnitude  # the weights are about 0.02

    def reset(self) -> None:
        torch._foreach_copy_(self.grads, self.values)

    @cached_property
    def torch_unscale(self) -> Callable[[], None]:
        found, inverse = (torch.full((), value, device=self.problem.device) for value in (0.0, 0.5))
        return partial(torch._amp_foreach_non_finite_check_and_unscale_, self.grads, found, inverse)


def _timm(o: Inputs) -> None:
    importlib.import_module("timm.utils.agc").adaptive_clip_grad(o.params, o.ratio)


class Function(NamedTuple):
    passes: int  # over the gradients' bytes, by mpt: each read and each write counts one
    calls: dict[str, Callable[[Inputs], Any]]  # by recipe


def _function(passes: int, **calls: Callable[[Inputs], Any]) -> Function:
    return Function(passes, calls)


FUNCTIONS = {
    "global_norm": _function(
        1, mpt=lambda o: mpt.global_norm(o.grads), torch=lambda o: nn.utils.get_total_norm(o.grads, foreach=True)
    ),
    "global_norm-inf": _function(1, mpt=lambda o: mpt.global_norm(o.grads, "inf")),
    "global_norm-1": _function(1, mpt=lambda o: mpt.global_norm(o.grads, 1)),
    "global_norm-3": _function(1, mpt=lambda o: mpt.global_norm(o.grads, 3)),
    "norms": _function(1, mpt=lambda o: mpt.norms(o.grads), torch=lambda o: torch.stack(torch._foreach_norm(o.grads))),
    "clip_grad_norm_": _function(
        3,
        mpt=lambda o: mpt.clip_grad_norm_(o.params, 1.0),
        torch=lambda o: nn.utils.clip_grad_norm_(o.params, 1.0, foreach=True),
    ),
    "clip_grad_value_": _function(
        2,
        mpt=lambda o: mpt.clip_grad_value_(o.params, o.max_value),
        torch=lambda o: nn.utils.clip_grad_value_(o.params, o.max_value, foreach=True),
    ),
    "clip_by_norm_": _function(3, mpt=lambda o: mpt.clip_by_norm_(o.grads, o.max_norm)),
    "clip_adaptive_": _function(4, mpt=lambda o: mpt.clip_adaptive_(o.grads, o.params, o.ratio), timm=_timm),
    "unscale_": _function(2, mpt=lambda o: mpt.unscale_(o.grads, 2.0), torch=lambda o: o.torch_unscale()),
    "accumulate_": _function(
        3, mpt=lambda o: mpt.accumulate_(o.grads, o.values), torch=lambda o: torch._foreach_add_(o.grads, o.values)
    ),
    "zero_": _function(1, mpt=lambda o: mpt.zero_(o.grads), torch=lambda o: torch._foreach_zero_(o.grads)),
    "clip_by_value": _function(
        2,
        mpt=lambda o: mpt.clip_by_value(o.grads, o.max_value),
        torch=lambda o: [grad.clamp(-o.max_value, o.max_value) for grad in o.grads],
    ),
    "clip_by_norm": _function(3, mpt=lambda o: mpt.clip_by_norm(o.grads, o.max_norm)),
    "clip_by_global_norm": _function(3, mpt=lambda o: mpt.clip_by_global_norm(o.grads, 1.0)),
    "clip_adaptive": _function(4, mpt=lambda o: mpt.clip_adaptive(o.grads, o.params, o.ratio)),
}


def bytes_moved(name: str, problem: Problem) -> int:
    """On a CPU, adaptive clipping reads the gradients only once, unless some unit is longer than a chunk."""
    short = all(math.prod(shape[1:] if len(shape) > 1 else shape) <= CHUNK for shape in problem.workload.shapes)
    saved = 1 if name.startswith("clip_adaptive") and problem.device.type == "cpu" and short else 0
    return (FUNCTIONS[name].passes - saved) * problem.dtype.itemsize * problem.workload.parameters


def _outcome(name: str, call: Callable[[Inputs], Any], inputs: Inputs) -> list[Tensor]:
    """The gradients after a function that works in place, else what the function returns."""
    inputs.reset()
    result = call(inputs)
    if name.endswith("_"):
        return [grad.clone() for grad in inputs.grads]
    return [result] if torch.is_tensor(result) else result


def _check(name: str, calls: dict[str, Callable[[Inputs], Any]], inputs: Inputs) -> None:
    ours = _outcome(name, calls["mpt"], inputs)
    for peer in calls.keys() - {"mpt"}:
        for index, (a, b) in enumerate(zip(ours, _outcome(name, calls[peer], inputs), strict=True)):
            if not torch.allclose(a.float(), b.float(), rtol=_TOLERANCE, atol=torch.finfo(b.dtype).smallest_normal):
                raise CheckFailed(
                    f"mpt and {peer} disagree on {name}, in tensor {index}, so their times cannot be compared. "
                    "Please report this with the output of `mpt info`."
                )


def trials(name: str, inputs: Inputs, peers: Collection[str]) -> dict[str, timing.Trial]:
    """One function by mpt and by those of `peers` that have it, checked to agree."""
    calls = {recipe: call for recipe, call in FUNCTIONS[name].calls.items() if recipe == "mpt" or recipe in peers}
    if name == "unscale_" and (inputs.problem.device.type, inputs.problem.dtype) == ("cuda", torch.bfloat16):
        calls.pop("torch", None)  # it has no such kernel
    _check(name, calls, inputs)
    moved, held = bytes_moved(name, inputs.problem), lambda: [*inputs.params, *inputs.grads]
    return {recipe: timing.Trial(inputs.reset, partial(call, inputs), moved, held) for recipe, call in calls.items()}
