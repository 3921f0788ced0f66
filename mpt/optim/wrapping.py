"""Any torch optimizer on fp32 masters of 16-bit weights."""

import contextlib
import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from mpt.engine import operations
from mpt.engine.admission import Operand
from mpt.engine.distributed import shards
from mpt.engine.settings import GroupSettings
from mpt.kernels import rules
from mpt.kernels.launches import run_uninterrupted
from mpt.optim import frameworks
from mpt.optim.base import FusedOptimizer
from mpt.optim.groups import Group, GroupSpec, ParamRef, param_refs
from mpt.optim.masters import Masters
from mpt.optim.state import checkpoint, master_bits
from mpt.optim.state.allocation import refuse_training_weight
from mpt.optim.state.tensors import State, States
from mpt.optim.stepper import Stepper

_LISTS = ("params", "param_names")
_FUSED_ONLY = {"ema_decay", "master", "state_dtype", "clip_value", "adaptive_clip"}


class MasterOptimizer(FusedOptimizer):
    """Runs `optimizer_class(masters, **options)` on fp32 masters of the parameters; see docs/recipes.md.

    Its groups and its state are those of that optimizer, with the model's parameters in place of the masters. Its
    stepper measures, then unscales, clips and widens the gradients, and brings a master up to date if something else
    has written its weight.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        params: ParamsT,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = True,
        **options: Any,
    ) -> None:
        if isinstance(optimizer_class, torch.optim.Optimizer) or not callable(optimizer_class):
            raise TypeError(
                f"optimizer_class is a {type(optimizer_class).__name__}; pass the class, as torch.optim.Adafactor"
            )
        self.max_grad_norm, self.skip_nonfinite = max_grad_norm, skip_nonfinite
        self.skip_grad_norm = options.pop("skip_grad_norm", None)
        self._start(
            Stepper(frameworks.shard_group_of(options.pop("shard_group", None)), options.pop("replica_group", None))
        )
        self._inner: Any = None
        self._stand_ins: dict[torch.Tensor, torch.Tensor] = {}
        self._widened = State(dict)  # the stepper's state: masters, and gradients in fp32
        super().__init__(params, {})
        self._masters().allocate_missing()
        self._inner = optimizer_class(list(map(self._with_stand_ins, self.param_groups)), **options)
        self.defaults = self._inner.defaults
        for group in self.param_groups:
            self._check_group(group)
        self._push()
        self._pull()

    def _start(self, stepper: Stepper) -> None:
        super()._start(stepper)
        self._listed: dict[torch.Tensor, torch.Tensor] = {}  # the masters that `state` shows

    def _read_group(self, group: Group, check: bool = True) -> tuple[GroupSpec, GroupSettings]:
        return GroupSpec(rules.WIDEN, master="fp32", replicated=bool(group.get("replicated"))), GroupSettings()

    def _check_group(self, group: Group) -> None:
        self._take_over_group_keys(group, leave=self.defaults)  # which are the inner optimizer's
        if ignored := group.keys() & _FUSED_ONLY - self.defaults.keys():
            raise ValueError(
                f"a group sets {min(ignored)}, which neither MasterOptimizer nor {type(self._inner).__name__} reads; "
                "remove it, or use one of mpt's fused optimizers"
            )

    # Loaders take their keys from `state`, so it lists the masters. The inner optimizer never sees them there.

    def _fused_state(self) -> States:
        """With any master that something has put into `state`, as `ZeroRedundancyOptimizer` does on loading."""
        shown = ((key, entry.get("master")) for key, entry in self.state.items() if isinstance(entry, dict))
        if given := [
            (key, master) for key, master in shown if master is not None and master is not self._listed.get(key)
        ]:
            masters = Masters(self.param_groups, self._widened, lambda index: self._read_group({})[0])
            masters.load_full([(self._index.find(self.param_groups, param), master) for param, master in given])
            self._list_masters()
        return self._widened

    def _changing_masters(self, change: Callable[[Masters], None]) -> None:
        super()._changing_masters(change)
        self._list_masters()

    def _kept_masters(self) -> dict[torch.Tensor, torch.Tensor]:
        return {p: kept["master"] for p, kept in self._widened.items() if master_bits.key_in(kept, p.dtype, p.shape)}

    def _unlist_masters(self) -> None:
        for param in [key for key, entry in self.state.items() if isinstance(entry, dict) and "master" in entry]:
            del self.state[param]["master"]
            if not self.state[param]:
                del self.state[param]
        self._listed.clear()

    def _list_masters(self, has_stepped: bool = False) -> None:
        """Not before the inner optimizer has its state: a distributed checkpoint would then not prime it."""
        was_listed = bool(self._listed)
        self._unlist_masters()
        if self.state or has_stepped or was_listed:
            self._listed.update(self._kept_masters())
            for param, master in self._listed.items():
                self.state.setdefault(param, {})["master"] = master

    # The inner optimizer

    def _master(self, param: torch.Tensor) -> torch.Tensor:
        """Or the parameter itself, if it is fp32 or has never been trainable."""
        return param if param.dtype == torch.float32 else self._widened.get(param, {}).get("master", param)

    def _stand_in(self, param: torch.Tensor) -> torch.Tensor:
        """What the inner optimizer has in a parameter's place: a leaf in the memory of its master."""
        master, leaf = self._master(param), self._stand_ins.get(param)
        if leaf is None or _place(leaf) != _place(master):
            if leaf is None or shards.is_distributed(master):
                leaf = self._stand_ins[param] = master.detach()
            else:  # the same object, since some optimizers keep a list of their own
                leaf.grad, leaf.data = None, master.detach()
        if leaf.requires_grad != param.requires_grad:
            leaf.requires_grad_(param.requires_grad)
        return leaf

    def _with_stand_ins(self, group: Group) -> Group:
        return {**group, "params": list(map(self._stand_in, group["params"]))}

    def _push(self) -> None:
        """Gives the inner optimizer these groups and this state."""
        inner, groups = self._inner, list(map(self._with_stand_ins, self.param_groups))
        for theirs, ours in zip(inner.param_groups, groups, strict=False):
            theirs.update(ours)
        inner.param_groups[:] = [*inner.param_groups[: len(groups)], *groups[len(inner.param_groups) :]]
        inner.state = defaultdict(dict, {self._stand_ins.get(key, key): entry for key, entry in self.state.items()})

    def _pull(self) -> None:
        """Takes over what it has made of them: some keep their estimates in the groups."""
        for ours, theirs in zip(self.param_groups, self._inner.param_groups, strict=True):
            ours.update({key: value for key, value in theirs.items() if key not in _LISTS})
        params = {id(stand_in): param for param, stand_in in self._stand_ins.items()}
        state = {params.get(id(key), key): entry for key, entry in self._inner.state.items()}
        self.state.clear()
        self.state.update(state)

    @contextlib.contextmanager
    def _through_inner(self, steps: bool = False) -> Iterator[None]:
        """Within this block the inner optimizer has the groups and the state, without the masters."""
        self._fused_state()
        was_listed = bool(self._listed)
        self._unlist_masters()
        self._push()
        try:
            yield
        finally:
            self._pull()
            self._list_masters(steps or was_listed)

    def add_param_group(self, param_group: Group) -> None:
        if self._inner is None:
            return super().add_param_group(param_group)
        with self._through_inner():
            super().add_param_group(param_group)
            try:
                self._check_group(self.param_groups[-1])
                self._masters().allocate_missing()
                self._inner.add_param_group(self._with_stand_ins(self.param_groups[-1]))
            except BaseException:
                self.param_groups.pop()
                raise

    # The step

    @torch._disable_dynamo
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, grad_norm: torch.Tensor | None = None
    ) -> Any:
        """As `Optimizer.step`, but it waits for the device to learn whether to run the inner optimizer."""
        if closure is not None and _calls_closure_itself(self._inner):
            if grad_norm is not None:
                raise ValueError(f"{type(self._inner).__name__} takes several gradients in a step; leave grad_norm out")
            self._refresh_masters([ref for ref in param_refs(self.param_groups) if ref.param.requires_grad])
            return self._step_inner(lambda: self._evaluate(closure))
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        run_uninterrupted(lambda: self._widen(grad_norm) and self._step_inner())
        return loss

    def _refresh_masters(self, chosen: list[ParamRef]) -> None:
        """Gives each a master that agrees with its weight, which something else may have written."""
        masters = self._masters()
        for ref in chosen:
            masters.set([(ref, masters.get(ref))])

    def _has_gradient(self, param: torch.Tensor) -> bool:
        return param.grad is not None or id(param) in self._stepper.summed

    def _trained(self) -> list[ParamRef]:
        return [ref for ref in param_refs(self.param_groups) if self._has_gradient(ref.param)]

    def _widen(self, grad_norm: torch.Tensor | None = None) -> bool:
        """Leaves fp32 gradients on the stand-ins, unless the step is to be skipped."""
        self._step(grad_norm)
        for group in self.param_groups:
            for param in group["params"]:
                self._stand_in(param).grad = self._widened[param]["grad"] if self._has_gradient(param) else None
        return not (self._stepper.status.has_norm and self.step_skipped.item())

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self._write_weights([ref for ref in param_refs(self.param_groups) if ref.param.requires_grad])
        with torch.enable_grad():
            loss = closure()
        if not self._widen():
            raise RuntimeError(
                f"{type(self._inner).__name__} evaluates the closure within its step, which cannot be skipped, and the "
                "gradients' norm was not finite or too large; lower the learning rate"
            )
        return loss

    def _step_inner(self, *closure: Callable[[], Any]) -> Any:
        with self._through_inner(steps=True):
            try:
                return self._inner.step(*closure)
            finally:  # a weight that lagged behind its master would count as written by the user, and undo the update
                self._write_weights(self._trained())
                self._copy_kept_gradients()

    def _copy_kept_gradients(self) -> None:
        """Some keep `p.grad` itself in their state, and the next step would overwrite it there."""
        for param, stand_in in self._stand_ins.items():
            entry, grad = self._inner.state.get(stand_in), self._widened.get(param, {}).get("grad")
            if isinstance(entry, dict) and grad is not None:
                address = _address(grad)
                entry.update({key: value.clone() for key, value in entry.items() if _address(value) == address})

    def _write_weights(self, chosen: list[ParamRef]) -> None:
        pairs = [(ref, self._master(ref.param)) for ref in chosen]
        for ref, master in pairs:
            if _address(leaf := self._stand_ins[ref.param]) != _address(master):  # after `p.data = ...`
                master.detach().copy_(leaf.detach())
        narrow = [(ref, master) for ref, master in pairs if master.dtype != ref.param.dtype]
        weights = Operand([ref.weight for ref, _ in narrow], lambda k: narrow[k][0].name)
        operations.copy(weights, Operand([shards.local(master) for _, master in narrow], weights.name)).run()
        torch.autograd.graph.increment_version([ref.param for ref in chosen])

    # Checkpoints

    @torch._disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with `master` added to the state of each 16-bit parameter that has one."""

        def replace(_: Any, packed: dict[str, Any]) -> dict[str, Any]:
            with self._through_inner():
                packed = self._inner.state_dict()
                packed["state"] = {key: copy.copy(entry) for key, entry in packed["state"].items()}
            masters = self._kept_masters()
            for ref in param_refs(self.param_groups):
                if ref.param in masters:
                    packed["state"].setdefault(ref.position, {})["master"] = masters[ref.param]
            return packed

        with self.register_state_dict_post_hook(replace, prepend=True):  # ahead of the user's hooks
            return super().state_dict()

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes a checkpoint of the inner optimizer alone, which leaves the masters as they are."""
        state_dict = checkpoint.through_pre_hooks(self, state_dict)
        keys = checkpoint.saved_keys(self.param_groups, state_dict)
        state, saved = dict(state_dict["state"]), []
        for ref in param_refs(self.param_groups):
            refuse_training_weight(ref, self._read_group({})[0], entry := state.get(keys[ref.position], {}))
            if "master" in entry:
                if not checkpoint.is_gap(entry["master"]):
                    ref.check_state("master", entry["master"])
                    saved.append((ref, entry["master"]))
                if rest := {key: value for key, value in entry.items() if key != "master"}:
                    state[keys[ref.position]] = rest
                else:
                    del state[keys[ref.position]]
        self._masters().allocate_missing()
        # Without a master, as when it is frozen for now, torch would cast its state to 16 bits.
        self._refresh_masters([ref for ref, _ in saved if self._master(ref.param).dtype != torch.float32])
        with self._through_inner():
            self._inner.load_state_dict({**state_dict, "state": state})
            self._masters().load_full(saved)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        self._push()
        widened = checkpoint.pickled(self._fused_state())
        kept = {"_inner": self._inner, "_stand_ins": self._stand_ins, "_widened": widened}
        return {**super().__getstate__(), **kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (fused := state.pop("_fused", None)) is not None:  # an earlier release's; see `legacy`
            state = {**vars(fused), **state, "_widened": {"state": fused.state}}
        if widened := state.get("_widened"):
            state["_widened"] = checkpoint.unpickled(widened["state"], widened.get("_pending_masters", ()))
        super().__setstate__(state)
        self._list_masters(any("master" in entry for entry in self.state.values() if isinstance(entry, dict)))


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    local = shards.local(tensor)
    return local.data_ptr(), local.dtype, local.shape, local.stride()


def _address(value: Any) -> int | None:
    local = shards.local(value)
    return local.data_ptr() if isinstance(local, torch.Tensor) and local.layout == torch.strided else None


def _calls_closure_itself(optimizer: Any) -> bool:
    """As L-BFGS does, whose `step` has no default for it."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
