"""A small training run for each row of the table, behind one interface."""

import torch
from torch import nn

import mpt
from tests.contracts.plain import globals_of
from tests.contracts.table import EMA_DECAY, RULES, STATES
from tests.helpers import FP32, parameter, parameters_of
from tests.rules import in_plain_torch

# On two ranks, the matrix has uneven shards and the single row an empty one. 8-bit blocks have ragged ends.
SHAPES = {"matrix": (9, 12), "single_row": (1, 7), "vector": (37,)}
MAX_GRAD_NORM, SKIP_GRAD_NORM = 4.0, 100.0  # a step's gradients have a norm of about 12
SCALING = {"init_scale": 64.0, "growth_interval": 3}


def tensors(seed):
    """Weights or gradients, with so few bits that every dtype and every loss scale keeps them."""
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).bfloat16().half().float() for name, shape in SHAPES.items()}


def whole(tensor):
    """A copy on the CPU, with all shards."""
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu().clone()


def groups_of(row, params):
    """Two groups: the matrices, and the last parameter."""
    *matrices, vector = params
    return [{"params": matrices}, {"params": [vector], **({"use_muon": False} if row.rule == "Muon" else {})}]


def storage_of(row):
    return {"state_dtype": STATES[row.state], "ema_decay": EMA_DECAY if row.average else None}


def in_fp32(row, params, state):
    """A checkpoint's `state` with 8-bit moments decoded, by loading it into an optimizer with fp32 ones."""
    if row.state != "int8" or not any(key.endswith("_codes") for entry in state.values() for key in entry):
        return state
    kind, options = RULES[row.rule]
    is_muon = {p: {"use_muon": p.ndim == 2} if kind is mpt.Muon else {} for p in params}
    groups = [{"params": [p], **is_muon[p]} for p in params]
    reader = kind(groups, **options, master=row.master, ema_decay=storage_of(row)["ema_decay"])
    reader.load_state_dict({**reader.state_dict(), "state": state})
    return {index: dict(reader.state[p]) for index, p in enumerate(params) if index in state}


class Model(nn.Module):
    """Its input is the gradients that it is to have."""

    def __init__(self, dtype, device, seed):
        super().__init__()
        for name, values in tensors(1000 + seed).items():
            self.register_parameter(name, parameter(values, device, dtype))

    def forward(self, grads):
        return sum((getattr(self, name).float() * grad).sum() for name, grad in grads.items())


def _halved(value):
    return tuple(map(_halved, value)) if isinstance(value, tuple) else value / 2 if isinstance(value, float) else value


class Run:
    """A model and its optimizer, stepped by `step()`.

    With `other=True` it has other weights and hyperparameters, which a checkpoint must then replace.
    """

    scaler = None
    limits = (("max_grad_norm", MAX_GRAD_NORM), ("skip_grad_norm", SKIP_GRAD_NORM))

    def __init__(self, row, device="cpu", *, other=False, shard=None):
        self.row, self.device, self.shard = row, device, shard
        self.model = Model(row.dtype, device, seed=int(other))
        if shard:
            shard(self.model)
        kind, options = RULES[row.rule]
        options = options | self.storage()
        options = {key: _halved(value) for key, value in options.items()} if other else options
        self.opt = self.optimizer(kind, groups_of(row, self.model.parameters()), **options, **dict(self.limits))

    def storage(self):
        return {"master": self.row.master, **storage_of(self.row)}

    def optimizer(self, kind, groups, **options):
        return kind(groups, **options)

    def another(self):
        return type(self)(self.row, self.device, other=True, shard=self.shard)

    # A step has three parts, so that the second can be interrupted.

    def loss(self, grads):
        return self.model({name: grad.to(self.device) for name, grad in grads.items()})

    def backward(self, grads):
        self.loss(grads).backward()

    def update(self):
        self.opt.step()

    def finish(self):
        self.opt.zero_grad()

    def step(self, grads):
        self.backward(grads)
        self.update()
        self.finish()

    def train(self, *seeds):
        for seed in seeds:
            self.step(tensors(seed))
        return self

    # What a user can see

    @property
    def grad_norm(self):
        return self.opt.grad_norm

    @property
    def skips(self):
        """Whether the last step was skipped, and how many were."""
        return bool(self.opt.step_skipped), self.opt.skipped_steps

    def weights(self):
        return list(self.model.parameters())

    def masters(self):
        return [self.opt.master_weights(p) for p in parameters_of(self.opt)]

    def saved_state(self):
        return self.opt.state_dict()["state"]

    def saved_globals(self):
        return self.opt.state_dict()["param_groups"][0]

    def values(self, *, decoded=False):
        """For each parameter, copies of its weight, its master's value, and the state and globals of a checkpoint."""
        weights, state = self.weights(), self.saved_state()
        state = in_fp32(self.row, weights, state) if decoded else state
        kind = RULES[self.row.rule][0]
        shared = globals_of(kind, self.saved_globals()) if kind.slots else {}
        entries = [
            {**state.get(index, {}), **shared, "weight": weight, "fp32 value": master}
            for index, (weight, master) in enumerate(zip(weights, self.masters(), strict=True))
        ]
        return [{key: whole(entry[key]) for key in sorted(entry)} for entry in entries]

    def snapshot(self, *, decoded=False):
        entries = zip(SHAPES, self.values(decoded=decoded), strict=True)
        return {f"{key} of {name}": value for name, entry in entries for key, value in entry.items()}

    # Checkpoints

    def checkpoint(self):
        parts = {"model": self.model, "opt": self.opt, "scaler": self.scaler}
        return {name: part.state_dict() for name, part in parts.items() if part is not None}

    def load(self, checkpoint):
        """In the order of the checkpoint's keys."""
        for name, state in checkpoint.items():
            getattr(self, name).load_state_dict(state)
        return self


class UnlimitedRun(Run):
    limits = ()


class InBackwardRun(UnlimitedRun):
    """It has no limits, since they need the global norm."""

    def backward(self, grads):
        self.grads = grads

    def update(self):
        self.opt.zero_grad()  # which an interrupted backward pass may have left
        loss = self.loss(self.grads)
        with self.opt.in_backward():
            loss.backward()


class LossScalerRun(Run):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.scaler = mpt.LossScaler(**SCALING)

    def backward(self, grads):
        self.scaler.scale(self.loss(grads)).backward()

    def update(self):
        self.scaler.step(self.opt)

    def finish(self):
        self.scaler.update()
        super().finish()


class MasterOptimizerRun(Run):
    def storage(self):
        return {}

    def optimizer(self, kind, groups, **options):
        return mpt.MasterOptimizer(in_plain_torch(kind), groups, **options)


class ContextRun(Run):
    """The context is model, optimizer and scaler in one. Its checkpoints hold no hyperparameters."""

    def __init__(self, row, device="cpu", *, other=False, shard=None):
        self.row, self.device, self.shard, self.skipped = row, device, shard, []
        kind, options = RULES[row.rule]
        options = {**options, **storage_of(row), **dict(self.limits)}
        self.lr = options.pop("lr")
        self.context = mpt.MixedPrecisionContext(
            mpt.MixedPrecisionConfig(row.dtype, **SCALING), optimizer=kind, **options
        )
        self.context.initialize({name: values.to(device, FP32) for name, values in tensors(1000 + other).items()})

    @property
    def scaler(self):
        return self.context.loss_scaler

    def backward(self, grads):
        self.grads = {name: self.scaler.scale(grad.to(self.device)).to(self.row.dtype) for name, grad in grads.items()}

    def update(self):
        self.skipped.append(not self.context.step(self.grads, self.lr))

    def finish(self):
        pass

    @property
    def grad_norm(self):
        return self.context.grad_norm

    @property
    def skips(self):
        return self.skipped[-1], sum(self.skipped)

    def weights(self):
        return [self.context.get_working_weights(name) for name in SHAPES]

    def masters(self):
        return [self.context.get_master_weights(name) for name in SHAPES]

    def saved_state(self):
        state = self.context.state_dict()["optimizer"]["state"]
        return {index: state[name] for index, name in enumerate(SHAPES) if name in state}

    def saved_globals(self):
        return self.context.state_dict()["optimizer"].get("globals")

    def checkpoint(self):
        return {"context": self.context.state_dict()}


RUNS = {
    "step": Run,
    "in_backward": InBackwardRun,
    "LossScaler": LossScalerRun,
    "Context": ContextRun,
    "MasterOptimizer": MasterOptimizerRun,
}


def start(row, device="cpu", shard=None):
    return RUNS[row.entry](row, device, shard=shard)


def start_with_ordinary_steps(row, device="cpu", shard=None):
    """A run that must have the bits of the row's: without its scaler, or without `in_backward()`."""
    return (RUNS | {"LossScaler": Run, "in_backward": UnlimitedRun})[row.entry](row, device, shard=shard)
