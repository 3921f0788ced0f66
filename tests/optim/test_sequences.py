"""Random sequences of steps, state edits, rebindings and checkpoints, against torch in float64."""

import copy
import pickle

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from tests.contracts.oracle import Oracle
from tests.contracts.plain import globals_of
from tests.contracts.runs import groups_of, in_fp32, storage_of, whole
from tests.contracts.table import RULES, TABLE, each_of, find
from tests.helpers import (
    BF16,
    FP32,
    INF,
    NORM_ULPS,
    assert_equal,
    assert_ulps,
    parameters_of,
    random_parameters,
    set_grad,
    set_random_grads,
    through_a_file,
)

pytestmark = pytest.mark.filterwarnings("ignore:mpt has skipped")

ROWS = [row for row in TABLE if row.entry == "step"]
# These also mix dtypes and kinds of master. Each mixture is another kernel, which for them other tests compile anyway.
MIXED = [find("SGD", "step"), find("AdamW", "step")]
MOST_PARAMETERS = 6

indices = st.integers(0, MOST_PARAMETERS - 1)
dtypes = st.sampled_from([FP32, BF16])


def with_gaps(tensor):
    return tensor.new_empty((*tensor.shape, 2))[..., 0].copy_(tensor)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor):
    return tensor.t().contiguous().t()


layouts = st.sampled_from([torch.clone, with_gaps, misaligned, transposed])


class Training(RuleBasedStateMachine):
    def __init__(self, row):
        super().__init__()
        self.row, self.saved = row, None
        self.kind, self.options = RULES[row.rule]

    @property
    def both(self):
        return self.ours, self.oracle.opt

    def pair(self, index):
        pairs = list(zip(*map(parameters_of, self.both), strict=True))
        return pairs[index % len(pairs)]

    def states(self, index):
        """Both optimizers' state for one parameter, if torch has any."""
        p, twin = self.pair(index)
        return (self.ours.state[p], self.oracle.opt.state[twin]) if self.oracle.opt.state.get(twin) else ()

    def new_parameters(self, dtype, *shapes):
        return random_parameters("cpu", dtype if self.row in MIXED else self.row.dtype, shapes)

    def new_optimizer(self, groups, max_grad_norm):
        master = "auto" if self.row in MIXED else self.row.master
        return self.kind(groups, **self.options, **storage_of(self.row), master=master, max_grad_norm=max_grad_norm)

    def step_both(self):
        norm = self.oracle.step([p.grad for p in parameters_of(self.ours)])
        self.ours.step()
        assert_ulps(self.ours.grad_norm, norm, NORM_ULPS, what="norm")

    @initialize(dtype=dtypes, max_grad_norm=st.sampled_from([None, 1.0]))
    def start(self, dtype, max_grad_norm):
        torch.manual_seed(0)
        params = self.new_parameters(FP32, (5, 7)) + self.new_parameters(dtype, (5, 7), (3,))
        self.oracle = Oracle(self.row, groups_of(self.row, params), max_grad_norm)
        self.ours = self.new_optimizer(groups_of(self.row, params), max_grad_norm)
        self.step()

    @invariant()
    def agrees_with_torch(self):
        params = parameters_of(self.ours)
        if self.row.state == "int8":
            state = in_fp32(self.row, params, self.ours.state_dict()["state"])
        else:
            state = {index: self.ours.state.get(p, {}) for index, p in enumerate(params)}
        shared = globals_of(self.kind, self.ours.param_groups[0])
        entries = [
            {**state.get(index, {}), **shared, "weight": whole(p), "fp32 value": self.ours.master_weights(p)}
            for index, p in enumerate(params)
        ]
        self.oracle.check(entries, [group["master"] for group in self.ours.param_groups for _ in group["params"]])

    # Steps

    @rule()
    def step(self):
        set_random_grads(parameters_of(self.ours))
        self.step_both()

    @rule(missing=st.sets(indices, max_size=2), layout=layouts)
    def step_on_some(self, missing, layout):
        set_random_grads(params := parameters_of(self.ours))
        for index, p in enumerate(params):
            p.grad = None if index in missing else layout(p.grad)
        self.step_both()

    @rule(index=indices)
    def overflow(self, index):
        set_random_grads(parameters_of(self.ours))
        set_grad(self.pair(index)[0], INF)
        self.ours.step()
        assert self.ours.step_skipped

    # Edits of the state

    @precondition(lambda self: self.row.state != "int8")  # which would round them anew
    @rule(index=indices, how=st.sampled_from(["in place", "data", "item"]), layout=layouts)
    def halve_moments(self, index, how, layout):
        for state in self.states(index):
            for key in sorted(state.keys() - {"step", "master", "remainder", "ema", "training_weight"}):
                if how == "in place":
                    state[key].mul_(0.5)
                elif how == "data":
                    state[key].data = layout(state[key] * 0.5)
                else:
                    state[key] = layout(state[key] * 0.5)

    @rule(index=indices)
    def replace_by_a_plain_dict(self, index):
        if states := self.states(index):
            self.ours.state[self.pair(index)[0]] = {key: value.clone() for key, value in states[0].items()}

    @rule(index=indices)
    def forget(self, index):
        p, twin = self.pair(index)
        self.ours.state.pop(p, None)
        self.oracle.opt.state.pop(twin, None)
        self.oracle.averages.pop(twin, None)
        twin.data.copy_(p)

    # Rebindings

    @rule(index=indices, layout=layouts)
    def move_weight(self, index, layout):
        p, _ = self.pair(index)
        if self.row.state != "int8" or layout is not transposed:  # other blocks would round the moments anew
            p.data = layout(p.detach())

    @rule(index=indices)
    def set_master(self, index):
        p, twin = self.pair(index)
        self.ours.set_master_weights(p, value := torch.randn(p.shape))
        twin.data.copy_(value.to(p.dtype) if self.row.master == "none" else value)
        assert_equal(self.ours.master_weights(p), twin.float())

    @precondition(lambda self: self.row in MIXED)
    @rule(index=indices, master=st.sampled_from(["auto", "fp32"]))
    def convert_masters(self, index, master):
        groups = self.ours.param_groups
        groups[index % len(groups)]["master"] = master
        self.step()

    # Groups

    @rule(index=indices, change=st.sampled_from([{"lr": 0.02}, {"lr": 0.0}, {"weight_decay": 0}, {"maximize": True}]))
    def change_options(self, index, change):
        for opt in self.both:
            opt.param_groups[index % len(opt.param_groups)].update(change)

    @precondition(lambda self: len(parameters_of(self.ours)) < MOST_PARAMETERS)
    @rule(dtype=dtypes)
    def add_group(self, dtype):
        group = {"params": self.new_parameters(dtype, (2, 9)), "lr": 0.05}
        self.oracle.opt.add_param_group(self.oracle.in_float64(group))
        self.ours.add_param_group(group)
        self.saved = None

    @rule()
    def reverse_order(self):
        for opt in self.both:
            opt.param_groups.reverse()
            opt.param_groups[0]["params"].reverse()
        self.saved = None

    # Copies and checkpoints

    @rule(duplicate=st.sampled_from([copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))]))
    def go_on_with_a_copy(self, duplicate):
        self.ours = duplicate(self.ours)

    @rule()
    def resume_in_a_new_optimizer(self):
        old = self.ours
        groups = [
            {key: group[key] for key in ("params", "master", "use_muon") if key in group} for group in old.param_groups
        ]
        self.ours = self.new_optimizer(groups, old.max_grad_norm)
        self.ours.load_state_dict(through_a_file(old.state_dict()))

    @rule()
    def save(self):
        checkpoints = [through_a_file((parameters_of(opt), opt.state_dict())) for opt in self.both]
        self.saved = checkpoints, dict(self.oracle.averages)

    @precondition(lambda self: self.saved)
    @rule()
    def roll_back(self):
        checkpoints, averages = self.saved
        self.oracle.averages = dict(averages)
        for opt, (weights, state) in zip(self.both, copy.deepcopy(checkpoints), strict=True):
            opt.load_state_dict(state)
            for p, weight in zip(parameters_of(opt), weights, strict=True):
                p.data.copy_(weight)


def fuzz(row, examples):
    budget = settings(
        max_examples=examples,
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],  # shrinking a failure takes minutes
        suppress_health_check=list(HealthCheck),
    )
    run_machine(lambda: Training(row), settings=budget)


@each_of(ROWS)
def test_any_sequence_agrees_with_torch(row):
    fuzz(row, 15 if row in MIXED else 4)


@pytest.mark.thorough
@each_of(ROWS)
def test_many_more_sequences_do(row):
    fuzz(row, 40)
