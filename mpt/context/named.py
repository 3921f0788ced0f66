"""One of mpt's optimizers on a context's masters: with gradients, learning rates and options given by name."""

from collections.abc import Mapping
from typing import Any

import torch

from mpt.optim import declaration, evaluation
from mpt.optim.optimizer import Optimizer
from mpt.optim.rules.muon import Muon
from mpt.optim.stepper import StepInputs

_DECIDED_ELSEWHERE = {
    "lr": "pass learning_rate to step()",
    "master": "the context always keeps fp32 masters",
    "skip_nonfinite": "step() always skips, and update_master_weights() never does",
}


def check(optimizer: object, options: Mapping[str, Any]) -> None:
    """All that can be checked before the names are known."""
    if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)) or issubclass(optimizer, Muon):
        raise TypeError(
            f"optimizer is {optimizer!r}; pass the class of one of mpt's elementwise optimizers, as mpt.AdamW, or a "
            "subclass of mpt.Optimizer"
        )
    if "lr" not in optimizer.hyperparameters:
        raise TypeError(f"{optimizer.__name__} has no hyperparameter 'lr' to take the learning rate; declare one")
    for key in options.keys() & _DECIDED_ELSEWHERE.keys():
        raise TypeError(f"the context takes no option {key!r}; {_DECIDED_ELSEWHERE[key]}")
    names = {name for value in options.values() if isinstance(value, Mapping) for name in value}
    NamedOptimizer(optimizer, options, dict.fromkeys((*names, "")), {})


def _parameter(master: torch.Tensor | None) -> torch.Tensor:
    if master is None:  # its shape is not known yet, and a rule need not take every shape
        return torch.nn.UninitializedParameter()
    param = master.detach()
    param.grad_dtype = None  # so that, until it has a gradient, it is taken to get one like its working weight
    return param


class NamedOptimizer:
    """Each name is a group. Its parameter is an alias of the master."""

    def __init__(
        self,
        optimizer: type[Optimizer],
        options: Mapping[str, Any],
        masters: Mapping[str, torch.Tensor | None],
        working: Mapping[str, torch.Tensor],
    ) -> None:
        by_name = {key: value for key, value in options.items() if isinstance(value, Mapping)}
        for key, values in by_name.items():
            if unknown := values.keys() - masters.keys():
                raise KeyError(
                    f"{key} has a value for {min(unknown)!r}, but no tensor has that name; use {list(masters)}"
                )
            if key not in (*optimizer.hyperparameters, *declaration.GROUP_OPTIONS):
                raise TypeError(f"{key} cannot differ by name; pass one value, or check its spelling")
        with torch.inference_mode(False):
            self._params = {name: _parameter(master) for name, master in masters.items()}
        groups = [
            {"params": [(name, param)], **{key: values[name] for key, values in by_name.items() if name in values}}
            for name, param in self._params.items()
        ]
        self.fused = optimizer(groups, **{key: value for key, value in options.items() if key not in by_name})
        self._working = list(working.values())
        self._max_grad_norm = self.fused.max_grad_norm
        self._moments = sorted((*optimizer.moments, *optimizer.squares, *optimizer.slots))  # marks its checkpoints
        self._globals = declaration.globals_of(optimizer)

    def step(
        self,
        grads: Mapping[str, torch.Tensor],
        rates: Mapping[str, Any],
        scaling: StepInputs | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        """With `scaling` the step also skips on an overflow, and writes the working weights."""
        fused = self.fused
        fused.skip_nonfinite, fused.max_grad_norm = scaling is not None, max_grad_norm or self._max_grad_norm
        for name, group in zip(self._params, fused.param_groups, strict=True):
            group["lr"] = rates.get(name, 0.0)
        inputs = scaling._replace(working=self._working) if scaling else StepInputs()
        fused._stepper.given(inputs._replace(grads=list(map(grads.get, self._params))), fused.step)

    def evaluated(self, name: str) -> torch.Tensor:
        fused, param = self.fused, self._params[name]
        if not evaluation.is_declared(type(fused)):
            return param.clone()
        return fused._evaluation().evaluated(fused._index.find(fused.param_groups, param))

    def state_dict(self) -> dict[str, Any]:
        """Refers to the live tensors: `multiprocessing` cannot send a copy that dies when the pickling ends."""
        names, saved = list(self._params), self.fused.state_dict()
        return {
            "moments": list(self._moments),
            "state": {names[k]: dict(entry) for k, entry in saved["state"].items()},
            **({"globals": {key: saved["param_groups"][0][key] for key in self._globals}} if self._globals else {}),
        }

    def load(self, saved: Any) -> None:
        """Into a new one, which stays without state if `saved` is None."""
        if saved is None:
            return
        if not isinstance(saved, Mapping) or not isinstance(state := saved.get("state"), Mapping):
            raise ValueError("the checkpoint has no valid 'optimizer'; pass a context's state_dict() unchanged")
        if saved.get("moments") != self._moments:
            raise ValueError(
                f"the checkpoint's optimizer keeps {saved.get('moments')}, but {type(self.fused).__name__} keeps "
                f"{self._moments}; make the context with the same optimizer=, or delete the key 'optimizer'"
            )
        if unknown := state.keys() - self._params.keys():
            raise ValueError(f"the checkpoint has optimizer state for the unknown {min(unknown)!r}; use the same names")
        by_index = {index: state[name] for index, name in enumerate(self._params) if name in state}
        shared = saved.get("globals", {})
        if not isinstance(shared, Mapping) or shared.keys() != set(self._globals):
            raise ValueError(
                "the checkpoint's optimizer has no valid 'globals'; pass a context's state_dict() unchanged"
            )
        groups = [group | dict(shared) for group in self.fused.state_dict()["param_groups"]]
        self.fused.load_state_dict({"param_groups": groups, "state": by_index})
