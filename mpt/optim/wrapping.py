"""Any torch optimizer on fp32 masters of 16-bit weights."""

import contextlib
import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import ParamsT

from mpt.engine import operations
from mpt.engine.admission import Operand
from mpt.engine.distributed import shards
from mpt.engine.settings import GroupSettings
from mpt.kernels import rules
from mpt.kernels.launches import run_uninterrupted
from mpt.optim import frameworks, stand_ins, text
from mpt.optim.base import FusedOptimizer
from mpt.optim.groups import Group, GroupSpec, ParamRef, param_refs
from mpt.optim.masters import Masters
from mpt.optim.stand_ins import StandIns
from mpt.optim.state import checkpoint, master_bits, shown_masters
from mpt.optim.state.allocation import refuse_training_weight
from mpt.optim.state.tensors import ParamState, State, States
from mpt.optim.stepper import Stepper

# Trainers unwrap an optimizer through these attributes, and would then step past the masters.
_NOT_FORWARDED = ("optimizer", "optim")
_MASTERS_KEY = "mpt_masters"  # in a checkpoint without torch's dict for each parameter: the masters by position
_FUSED_ONLY = {"ema_decay", "master", "state_dtype", "clip_value", "adaptive_clip"}


class _Skipped(BaseException):
    """Leaves the inner optimizer's step before it has changed a weight."""


class _Fingerprint(NamedTuple):
    """Of a tensor. The norm shows an edit through `.data`, which no version counter does."""

    norm: float
    version: int
    address: int | None


_Fingerprints = dict[torch.Tensor, _Fingerprint]  # by parameter


class MasterOptimizer(FusedOptimizer):
    """Runs `optimizer_class(masters, **options)` on fp32 masters of the parameters; see docs/recipes.md.

    Its groups and its state are those of that optimizer, with the model's parameters in place of the masters. Its
    stepper measures, then unscales, clips and widens the gradients, and brings a master up to date if something else
    has written its weight. Any attribute that it lacks is that optimizer's.
    """

    _inner: Any = None
    _is_inside = False  # between `_enter` and `_leave`
    _is_stateless = False  # the inner optimizer has stepped, and has kept nothing in `state`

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
        self.max_grad_norm, self.skip_nonfinite = max_grad_norm, text.as_flag(skip_nonfinite, "skip_nonfinite")
        self.skip_grad_norm = options.pop("skip_grad_norm", None)
        self._start(
            Stepper(frameworks.shard_group_of(options.pop("shard_group", None)), options.pop("replica_group", None))
        )
        self._stand_ins = StandIns({})
        self._widened = State(dict)  # the stepper's state: masters, and gradients in fp32
        given: Any = params if isinstance(params, torch.Tensor | torch.nn.Module) else stand_ins.listed(params)
        is_model = isinstance(given, torch.nn.Module)
        form = list(map(copy.copy, given)) if isinstance(given, list) and given and type(given[0]) is dict else given
        super().__init__(given.named_parameters() if is_model else given, {})  # which edits the groups
        self._masters().allocate_missing()
        self._attach()
        self._inner = optimizer_class(self._stand_ins.substituted(form), **options)
        self._check_inner(is_model)
        self._write_weights()
        self._leave()
        for param in self._stand_ins.leaves.keys() - {ref.param for ref in param_refs(self.param_groups)}:
            self._widened.pop(param, None)  # The inner optimizer has left it out.
        for group in self.param_groups:
            self._check_group(group)

    def _check_inner(self, is_on_model: bool) -> None:
        name, leaves = type(self._inner).__name__, self._stand_ins.leaves.values()
        if not hasattr(self._inner, "state") or not hasattr(self._inner, "param_groups"):
            raise TypeError(f"{name} lacks an optimizer's `state` or `param_groups`; use it without MasterOptimizer")
        if is_on_model and any(leaf._backward_hooks or leaf._post_accumulate_grad_hooks for leaf in leaves):
            raise TypeError(
                f"{name} updates from gradient hooks, and no backward pass reaches the masters; use it without "
                "MasterOptimizer, or use in_backward() of one of mpt's fused optimizers"
            )

    def _start(self, stepper: Stepper) -> None:
        super()._start(stepper)
        self._shown = shown_masters.ShownMasters(self)
        self._versions: dict[torch.Tensor, int] = {}  # of the stand-ins, when they were attached
        # For each parameter whose stand-in has been given a gradient: how many tensors used that memory before.
        self._lent: dict[torch.Tensor, int] = {}

    def _read_group(self, group: Group, check: bool = True) -> tuple[GroupSpec, GroupSettings]:
        return GroupSpec(rules.WIDEN, master="fp32", replicated=bool(group.get("replicated"))), GroupSettings()

    def _check_group(self, group: Group) -> None:
        text.as_flag(group.get("replicated"), "replicated")
        self._take_over_group_keys(group, leave=self.defaults)  # which are the inner optimizer's
        if ignored := group.keys() & _FUSED_ONLY - self.defaults.keys():
            raise ValueError(
                f"a group sets {min(ignored)}, which neither MasterOptimizer nor {type(self._inner).__name__} reads; "
                "remove it, or use one of mpt's fused optimizers"
            )

    # The masters in `state`, where loaders and offloaders look. The inner optimizer never sees them there.

    def _fused_state(self) -> States:
        """With any master that something has put into `state`, as `ZeroRedundancyOptimizer` does on loading."""
        if not self._is_inside and (given := self._shown.replaced(self.state)):
            masters = Masters(self.param_groups, self._widened, lambda index: self._read_group({})[0])
            for param, master in given.items():
                ref = self._index.find(self.param_groups, param)
                ref.check_state("master", master)
                is_offloaded = master.device != param.device and shards.shard_spec(master) == shards.shard_spec(param)
                if is_offloaded and master_bits.key_in({"master": master}, param.dtype, param.shape):
                    self._widened.setdefault(param, ParamState())["master"] = master  # the next step fetches it
                else:
                    masters.load_full([(ref, master)])
            self._shown.hide(self.state)
            self._is_stateless |= not self.state  # Only masters were loaded, and they must stay in view.
            self._show_masters()
        return self._widened

    def _changing_masters(self, change: Callable[[Masters], None]) -> None:
        super()._changing_masters(change)
        self._shown.hide(self.state)
        self._show_masters()

    def _show_masters(self) -> None:
        """Not before the inner optimizer has its state: a distributed checkpoint would then not prime it."""
        masters = shown_masters.kept(self._widened) if self.state or self._is_stateless else {}
        params = (param for group in self.param_groups for param in group["params"])
        self._shown.show(self.state, {param: masters[param] for param in params if param in masters})

    # Masters and weights

    def _master(self, param: torch.Tensor) -> torch.Tensor:
        """Or the parameter itself, if it is fp32 or has never been trainable."""
        entry = self._widened.get(param, {})
        return entry["master"] if master_bits.key_in(entry, param.dtype, param.shape) else param

    def _rounds_to_weight(self, ref: ParamRef) -> bool:
        master = shards.local(self._master(ref.param))
        if master is ref.weight or master.is_meta:
            return True
        return master.device == ref.weight.device and torch.equal(master.to(ref.param.dtype), ref.weight)

    def _refresh_masters(self) -> None:
        """Gives each parameter that was not just stepped a master that agrees with its weight, on its device."""
        if not (refs := [ref for ref in param_refs(self.param_groups) if ref.param not in self._lent]):
            return
        masters = self._masters()
        for ref in refs:
            if ref.param.dtype in (torch.bfloat16, torch.float16):
                is_missing = ref.param.requires_grad and self._master(ref.param) is ref.param
                if is_missing or not self._rounds_to_weight(ref):
                    masters.set([(ref, masters.get(ref))])

    def _write_weights(self) -> bool:
        """A weight that lagged behind its master would count as written by the user, and undo the update.

        Returns whether any master may have moved.
        """
        written = []
        for ref in param_refs(self.param_groups):
            leaf, master = self._stand_ins.leaves[ref.param], self._master(ref.param)
            is_rebound = _address(leaf) != _address(master)  # by `p.data = ...`
            if is_rebound:
                shards.local(master).detach().copy_(shards.local(leaf).detach())
            is_edited = is_rebound or leaf._version != self._versions[ref.param]
            if is_edited or ref.param in self._lent or not self._rounds_to_weight(ref):
                written.append((ref, master))
        if narrow := [(ref, master) for ref, master in written if master is not ref.param]:
            weights = Operand([ref.weight for ref, _ in narrow], lambda k: narrow[k][0].name)
            operations.copy(weights, Operand([shards.local(master) for _, master in narrow], weights.name)).run()
        torch.autograd.graph.increment_version([ref.param for ref, _ in written])
        return bool(written)

    # Running the inner optimizer

    def _attach(self) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                if param not in self._lent:  # or it is attached already
                    self._versions[param] = self._stand_ins.attach(param, self._master(param))._version

    def _enter(self) -> None:
        """Gives the inner optimizer the masters' memory, the groups and the state."""
        self._fused_state()
        self._attach()
        self._shown.hide(self.state)
        self._stand_ins.push(self.param_groups, self.state, self._inner)
        self._stand_ins.refuse_backward()
        self._is_inside = True

    def _leave(self) -> None:
        """Takes them back."""
        self._stand_ins.allow_backward()
        self._stand_ins.cancel_callback()
        self._take_back_gradients()
        self._stand_ins.pull(self.param_groups, self.state, self._inner)
        self._stand_ins.detach_all()
        self.defaults = self._inner.defaults
        self._show_masters()
        self._is_inside = False

    @contextlib.contextmanager
    def _through_inner(self, writes: bool = False) -> Iterator[None]:
        """Around any call of the inner optimizer. With `writes`, the weights follow what it does to the masters."""
        if (self := self._unwrapped())._is_inside:  # from a hook of the inner optimizer
            yield
            return
        if writes:
            shards.wait_for_uploads(self._stand_ins.leaves)
            self._refresh_masters()
        self._enter()
        optimizers = [self._inner, *filter(_is_optimizer, vars(self._inner).values())]
        patched = [each for each in optimizers if writes and "zero_grad" not in vars(each)]
        try:
            for each in patched:
                each.zero_grad = functools.partial(self._zero_both, each.zero_grad)
            yield
        finally:
            for each in patched:
                vars(each).pop("zero_grad", None)
            if self._is_inside:  # which it is not if the closure has raised
                try:
                    if writes:
                        self._write_weights()
                finally:
                    self._leave()

    def _zero_both(self, zero_grad: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The inner optimizer's `zero_grad`, when that calls it, also clears the model's gradients."""
        self._stand_ins.cancel_callback()
        super().zero_grad(kwargs.get("set_to_none", args[0] if args else True))
        return zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: Group) -> None:
        if self._inner is None:
            return super().add_param_group(param_group)
        given = copy.copy(stand_ins.listed([param_group])[0])
        with self._through_inner():
            super().add_param_group(param_group)
            self._check_group(param_group)  # if anything raises, the group goes, since the inner optimizer lacks it
            self._masters().allocate_missing()
            self._attach()
            self._inner.add_param_group(self._stand_ins.substituted(given))

    # The inner optimizer's further members

    def _has_member(self, name: str) -> bool:
        return self._inner is not None and name not in _NOT_FORWARDED and not name.startswith("__")

    def __getattr__(self, name: str) -> Any:
        if not self._has_member(name) or hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        with self._through_inner() if _is_property(self._inner, name) else contextlib.nullcontext():
            value = getattr(self._inner, name)
        hooks = vars(value).get("_optimizer_step_pre_hooks") if _is_optimizer(value) else None
        if hooks is not None and _refuse_direct_step not in hooks.values():
            value.register_step_pre_hook(_refuse_direct_step)
        if inspect.ismethod(value) and (value.__self__ is self._inner or _is_optimizer(value.__self__)):
            return functools.wraps(value)(functools.partial(self._call, value))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        ours = self._unwrapped()
        if self is not ours or not self._has_member(name) or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        elif _is_property(self._inner, name):
            self._call(setattr, self._inner, name, value)
        elif hasattr(self._inner, name) and not inspect.ismethod(getattr(self._inner, name)):
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)

    @torch._disable_dynamo
    def _call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Gradients are widened only if it looks at them, as SAM's `first_step` does and `eval` does not."""
        if self._is_inside:  # from a hook of the inner optimizer, which has the gradients of the call around it
            return method(*args, **kwargs)
        masters: _Fingerprints = {}
        grads: _Fingerprints = {}

        def widen() -> None:
            self._write_weights()
            self._widen()
            masters.update(self._master_fingerprints())
            grads.update(self._gradient_fingerprints())

        with self._through_inner(writes=True):
            self._stand_ins.on_first_grad_access(widen)
            result = method(*args, **kwargs)
            is_edited = any(found != grads.get(param) for param, found in self._pass_on_zeros().items())
            # All ranks take the masters' norms, edited or not. A step of size 0 looks like no step, so this only warns.
            if masters and masters == self._master_fingerprints() and is_edited:
                warnings.warn(
                    f"{method.__name__}() edits gradients and moves no weight. MasterOptimizer gives each call fresh "
                    "fp32 copies, so a later step does not see the edit; edit the model's gradients, or clip with "
                    "max_grad_norm",
                    RuntimeWarning,
                    stacklevel=3,
                )
        return self._block(result) if isinstance(result, contextlib.ContextDecorator) else result

    @contextlib.contextmanager
    def _block(self, manager: Any) -> Iterator[Any]:
        """For a method that is a `contextmanager`, whose code runs only when the block begins and ends."""
        with contextlib.ExitStack() as stack:
            value = self._call(manager.__enter__)
            stack.push(functools.partial(self._call, manager.__exit__))
            yield value

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if type(self._inner).zero_grad is not torch.optim.Optimizer.zero_grad:
            with self._through_inner(writes=True):  # not `_call`, which would measure the gradients that are gone
                type(self._inner).zero_grad(self._inner, *(() if set_to_none else (False,)))

    # Gradients

    def _stepped(self) -> list[ParamRef]:
        """The parameters for which `_step` has just widened a gradient."""
        is_summed = self._stepper.sums.is_closed
        return [ref for ref in param_refs(self.param_groups) if ref.param.grad is not None or is_summed(ref.param)]

    def _widen(self, grad_norm: torch.Tensor | None = None) -> bool:
        """Leaves fp32 gradients on the stand-ins, unless the step is to be skipped. Sums stay, as `.grad` does.

        Write the weights first if masters have moved, or the stepper takes those for stale ones.
        """
        self._take_back_gradients()
        self._refuse_sparse_gradients()
        self._step(grad_norm, keeps_sums=True)
        self._attach()
        if self._stepper.status.has_norm and self.step_skipped.item():
            return False
        for ref in self._stepped():
            grad = self._widened[ref.param]["grad"]
            self._lent[ref.param] = _users(grad)
            self._stand_ins.leaves[ref.param].grad = grad.detach()
        return True

    def _refuse_sparse_gradients(self) -> None:
        if any(p.grad is not None and p.grad.is_sparse for group in self.param_groups for p in group["params"]):
            ref = next(ref for ref in param_refs(self.param_groups) if getattr(ref.param.grad, "is_sparse", False))
            raise TypeError(
                f"the gradient of {ref.name} is sparse, and MasterOptimizer widens only dense ones; keep that "
                "parameter in fp32 with an optimizer of its own, or set sparse=False and wrap a dense optimizer"
            )

    def _master_fingerprints(self) -> _Fingerprints:
        return _fingerprints({param: leaf for param, leaf in self._stand_ins.leaves.items() if param.requires_grad})

    def _gradient_fingerprints(self) -> _Fingerprints:
        self._stand_ins.cancel_callback()
        return _fingerprints({p: leaf.grad for p, leaf in self._stand_ins.leaves.items() if leaf.grad is not None})

    def _pass_on_zeros(self) -> _Fingerprints:
        """A gradient that the inner optimizer has zeroed in place is zeroed in the model too. Returns the others."""
        found = self._gradient_fingerprints()
        for param in [param for param, each in found.items() if each.norm == 0]:
            del found[param]
            self._stepper.sums.clear_one(param, set_to_none=False)
            if param.grad is not None:
                param.grad.detach().zero_()
        return found

    def _take_back_gradients(self) -> None:
        """Some optimizers keep `p.grad` itself, which the next step must not overwrite."""
        while self._lent:
            param, users = self._lent.popitem()
            leaf, grad = self._stand_ins.leaves[param], self._widened[param]["grad"]
            if leaf.grad is None:  # cleared by the inner optimizer
                param.grad = None
                self._stepper.sums.clear_one(param, set_to_none=True)
            leaf.grad = None
            if _users(grad) <= users:
                continue
            if isinstance(entry := self._inner.state.get(leaf), dict):
                entry.update({key: value.clone() for key, value in entry.items() if _address(value) == _address(grad)})
            if _users(grad) > users:  # It is kept somewhere else, so the next step gets new memory, which is slower.
                del self._widened[param]["grad"]

    # The step

    @torch._disable_dynamo
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, grad_norm: torch.Tensor | None = None, **kwargs: Any
    ) -> Any:
        """As `Optimizer.step`, but it waits for the device to learn whether to run the inner optimizer."""
        self = self._unwrapped()
        if closure is not None and _schedules_closure(self._inner):
            loss = self._step_with_closure(closure, grad_norm, kwargs)
            self._stepper.sums.clear()
            return loss
        results = []
        if closure is not None:
            with torch.enable_grad():
                results.append(closure())
        run_uninterrupted(lambda: results.append(self._step_once(grad_norm, kwargs)), self._stepper.sums.clear)
        return results[0]

    def _step_once(self, grad_norm: torch.Tensor | None, kwargs: dict[str, Any]) -> Any:
        if not self._widen(grad_norm):
            return self._stand_ins.detach_all()
        with self._through_inner(writes=True):
            return self._step_inner(**kwargs)

    def _step_inner(self, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._inner.step(*args, **kwargs)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
            raise RuntimeError(
                f"{type(self._inner).__name__} differentiates the gradients, and those of the masters have no graph; "
                "use it alone, on fp32 weights under torch.autocast"
            ) from error
        if self._lent:
            self._is_stateless = not self._inner.state
        return result

    def _step_with_closure(
        self, closure: Callable[..., Any], grad_norm: torch.Tensor | None, kwargs: dict[str, Any]
    ) -> Any:
        """The inner optimizer decides when to evaluate: SAM, for one, first moves along the gradients that it finds."""
        name, needs_closure = type(self._inner).__name__, _needs_closure(self._inner)
        several = ValueError(f"{name} takes several gradients in a step; leave grad_norm out")
        if needs_closure and grad_norm is not None:
            raise several
        loss, has_widened, has_moved = None, False, False

        def write_weights() -> None:
            nonlocal has_moved
            has_moved |= self._write_weights()

        def widen() -> None:
            nonlocal has_widened
            if has_widened and grad_norm is not None:
                raise several
            is_usable = self._widen(grad_norm)
            self._refresh_masters()  # The closure may have written weights that it gave no gradient.
            self._attach()
            if not is_usable and needs_closure:
                raise RuntimeError(
                    f"{name} evaluates the closure within its step, which cannot be skipped, and the "
                    "gradients' norm was not finite or too large; lower the learning rate"
                )
            if not is_usable and not has_widened and not has_moved:
                raise _Skipped
            has_widened = True  # From here on it runs to its end, if need be without gradients, to undo its moves.

        def widen_before_closure() -> None:
            write_weights()
            widen()

        def evaluate(*args: Any, **keywords: Any) -> Any:
            nonlocal loss
            write_weights()
            self._pass_on_zeros()
            self._leave()  # so that the closure finds the groups and the state as it would between steps
            with torch.enable_grad():
                loss = closure(*args, **keywords)
            self._enter()
            widen()
            return loss

        with contextlib.suppress(_Skipped), self._through_inner(writes=True):
            self._stand_ins.on_first_grad_access(widen_before_closure)
            return self._step_inner(closure=evaluate, **kwargs)
        return loss

    # Checkpoints

    @torch._disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with `master` added to the state of each 16-bit parameter that has one."""

        def replace(_: Any, packed: dict[str, Any]) -> dict[str, Any]:
            with self._through_inner():
                packed = _with_own_dicts(self._inner.state_dict())
            entries = packed["state"] if _has_torchs_form(packed) else None
            masters = shown_masters.kept(self._widened)
            for ref in param_refs(self.param_groups):
                if entries is not None and isinstance(entry := entries.get(ref.position, {}), dict):
                    shown_masters.add(entry, masters.get(ref.param))
                    entries.update({ref.position: entry} if entry else {})
                elif ref.param in masters:
                    packed.setdefault(_MASTERS_KEY, {})[ref.position] = masters[ref.param]
            return packed

        with self.register_state_dict_post_hook(replace, prepend=True):  # ahead of the user's hooks
            return super().state_dict()

    def _without_masters(self, state_dict: dict[str, Any]) -> tuple[dict[str, Any], dict[int, Any]]:
        """The inner optimizer's checkpoint, and the masters by position."""
        state_dict = dict(state_dict)
        masters = dict(state_dict.pop(_MASTERS_KEY, {}))
        if _has_torchs_form(state_dict) or type(self._inner).state_dict is torch.optim.Optimizer.state_dict:
            keys = checkpoint.saved_keys(self.param_groups, state_dict)
            state = state_dict["state"] = dict(state_dict["state"])
            for ref in param_refs(self.param_groups):
                if not isinstance(entry := state.get(keys[ref.position]), dict):
                    continue
                refuse_training_weight(ref, self._read_group({})[0], entry)
                is_inners = shown_masters.is_shared(self.state.get(ref.param)) and not shown_masters.is_shared(entry)
                if (key := shown_masters.key_of(entry)) and not is_inners:
                    masters[ref.position] = shown_masters.get(entry)
                    state[keys[ref.position]] = {name: value for name, value in entry.items() if name != key}
                    if len(entry) == 1:
                        del state[keys[ref.position]]
        return state_dict, {k: v for k, v in masters.items() if v is not None and not checkpoint.is_gap(v)}

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes a checkpoint of the inner optimizer alone, which leaves the masters as they are."""
        state_dict, by_position = self._without_masters(checkpoint.through_pre_hooks(self, state_dict))
        saved = [
            (ref, by_position[ref.position]) for ref in param_refs(self.param_groups) if ref.position in by_position
        ]
        for ref, master in saved:
            ref.check_state("master", master)
        masters = self._masters()
        masters.allocate_missing()
        # torch casts state to each master's dtype and device, so frozen and offloaded parameters need theirs now.
        for ref in param_refs(self.param_groups):
            master = self._master(ref.param)
            is_wanted = ref.position in by_position or (ref.param.requires_grad and ref.param.itemsize == 2)
            if master.device != ref.param.device or (is_wanted and master.dtype != torch.float32):
                masters.set([(ref, masters.get(ref))])
        with self._through_inner():
            self._inner.load_state_dict(state_dict)
            masters.load_full(saved)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        widened = checkpoint.pickled(self._fused_state())
        with self._through_inner():  # which brings the inner optimizer's groups up to date
            kept = {"_inner": self._inner, "_stand_ins": self._stand_ins.leaves, "_is_stateless": self._is_stateless}
        return {**super().__getstate__(), **kept, "_widened": widened}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (fused := state.pop("_fused", None)) is not None:  # an earlier release's; see `legacy`
            state = {**vars(fused), **state, "_widened": {"state": fused.state}}
        if widened := state.get("_widened"):
            state["_widened"] = checkpoint.unpickled(widened["state"], widened.get("_pending_masters", ()))
            state["_stand_ins"] = StandIns(state["_stand_ins"])
            entries = [entry for entry in state["state"].values() if isinstance(entry, dict)]
            state.setdefault("_is_stateless", bool(entries) and all(entry.keys() == {"master"} for entry in entries))
        inner = state.pop("_inner", self._inner)
        super().__setstate__(state)
        self._inner = inner  # last, since from now on an attribute that it has is set there
        if widened:
            self._stand_ins.detach_all()
            self._shown.hide(self.state)
            self._show_masters()


def _address(value: Any) -> int | None:
    local = shards.local(value)
    return local.data_ptr() if isinstance(local, torch.Tensor) and local.layout == torch.strided else None


def _fingerprints(tensors: dict[torch.Tensor, torch.Tensor]) -> _Fingerprints:
    """Waits for the device."""
    found = Operand([tensor.detach() for tensor in tensors.values()], lambda _: "a tensor of the inner optimizer")
    norms = operations.norms(found, 2.0).nan_to_num(-1.0).tolist() if tensors else []  # NaN would equal nothing
    pairs = zip(tensors.items(), norms, strict=True)
    return {param: _Fingerprint(norm, tensor._version, _address(tensor)) for (param, tensor), norm in pairs}


def _users(tensor: torch.Tensor) -> int:
    """Rises with each further tensor in the same memory."""
    return torch._C._storage_Use_Count(shards.local(tensor).untyped_storage()._cdata)


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, torch.optim.Optimizer)


def _is_property(optimizer: object, name: str) -> bool:
    return isinstance(getattr(type(optimizer), name, None), property)


def _refuse_direct_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """`_through_inner` replaces `zero_grad` for the length of a call, which tells that one is running."""
    if "zero_grad" not in vars(optimizer):
        raise RuntimeError(
            f"this {type(optimizer).__name__} is within a MasterOptimizer, and has gradients only while that runs it; "
            "call step(), or another method, of the MasterOptimizer"
        )


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """As L-BFGS does, whose `step` has no default for it."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def _schedules_closure(optimizer: torch.optim.Optimizer) -> bool:
    """False if it takes none, or is known to evaluate it once at the start: doing that for it is faster."""
    if "closure" not in inspect.signature(optimizer.step).parameters:
        return False
    return _needs_closure(optimizer) or not optimizer.step.__module__.startswith("torch.optim.")


def _has_torchs_form(state_dict: dict[str, Any]) -> bool:
    return isinstance(state_dict.get("state"), dict) and "param_groups" in state_dict


def _with_own_dicts(value: Any) -> Any:
    """A checkpoint may hold the live entries of `state`, in which the masters are about to be shown."""
    if not isinstance(value, dict):
        return value
    copied = copy.copy(value)
    copied.update({key: _with_own_dicts(each) for key, each in value.items()})
    return copied
