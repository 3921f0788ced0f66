"""`MasterOptimizer` cannot be told from its inner optimizer on fp32 weights."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch.optim import SGD, AdamW

import mpt
from tests.helpers import BF16, FP32, INF, cases, clones, parameter, parameters_of, random_parameters, through_a_file
from tests.optim.test_master_optimizer import assert_follows, in_fp32, train_both, twins


class Sam(torch.optim.Optimizer):
    """As published: it shares its groups with the optimizer within it."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.base, self.rho = SGD(self.param_groups, lr=lr), 0.5
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def first_step(self):
        for p in parameters_of(self):
            if p.grad is not None:
                self.state[p]["old"] = p.clone()
                p.add_(self.rho * p.grad.sign())
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for p in parameters_of(self):
            p.data = self.state[p].pop("old", p.data)
        self.base.step()

    def step(self, closure=None):
        self.first_step()
        closure()
        self.second_step()


class Averaging(SGD):
    """Has state from the start, under a key that mpt uses too, and methods that write the weights through `.data`."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        for p in parameters_of(self):
            self.state[p]["master"] = p.detach() / 3

    def step(self, closure=None):
        loss = closure and closure()
        super().step()
        for p in parameters_of(self):
            self.state[p]["master"].lerp_(p.detach(), getattr(p, "weight_of_new", 0.5))
        return loss

    def swap(self):
        for p in parameters_of(self):
            old = p.data.clone()
            p.data.copy_(self.state[p]["master"])
            self.state[p]["master"] = old

    @contextlib.contextmanager
    def swapped(self):
        self.swap()
        yield
        self.swap()

    @property
    def total(self):
        return sum(entry["master"].sum() for entry in self.state.values())


def sam_at_one():
    p = parameter([1.0], "cpu", BF16, grad=1.0)
    return p, mpt.MasterOptimizer(Sam, [p], lr=0.1), lambda scale=1.0: (p.square() * scale / 2).sum().backward()


@pytest.mark.parametrize("by_closure", [True, False])
def test_sam_takes_its_second_gradient_at_the_moved_weight(by_closure):
    p, opt, closure = sam_at_one()
    if by_closure:
        opt.step(closure)
    else:
        opt.first_step()
        closure()
        opt.second_step()
    assert opt.master_weights(p).item() == pytest.approx(0.85)
    assert p == torch.tensor(0.85).bfloat16()


@pytest.mark.parametrize("second", [False, True])
def test_sam_skips_if_either_gradient_is_not_finite(second):
    p, opt, closure = sam_at_one()
    p.grad.fill_(1.0 if second else INF)
    opt.step(lambda: closure(INF if second else 1.0))
    assert (p.item(), opt.master_weights(p).item(), opt.skipped_steps) == (1, 1, 1)


def test_attributes_and_the_groups_of_an_optimizer_within_are_the_inner_optimizers():
    p, opt, closure = sam_at_one()
    opt.rho, opt.base.param_groups[0]["lr"] = 1.0, 0.25
    opt.step(closure)
    assert (p.item(), opt.rho, opt.param_groups[0]["lr"]) == (0.5, 1.0, 0.25)
    assert not hasattr(opt, "train")
    with pytest.raises(RuntimeError, match="within a MasterOptimizer"):
        opt.base.step()


@cases("dtype", {"bf16": BF16, "fp32": FP32})
def test_its_own_master_and_the_parameters_attributes_survive_a_resume(dtype):
    opt, reference = twins(Averaging, dtype)
    train_both(opt, reference, 0)
    saved, opt = through_a_file(opt.state_dict()), mpt.MasterOptimizer(Averaging, clones(parameters_of(opt)), lr=1.0)
    opt.load_state_dict(saved)
    opt = copy.deepcopy(opt)
    for each in (opt, reference):
        parameters_of(each)[0].weight_of_new = 0.125
    train_both(opt, reference, 1)
    assert_follows(opt, reference)
    assert opt.total == reference.total


def test_weights_follow_methods_which_see_outside_writes_and_measure_nothing():
    opt, reference = twins(Averaging)
    train_both(opt, reference, 0)
    for each in (opt, reference):
        parameters_of(each)[0].data[0] = 7.0
    parameters_of(opt)[0].grad.fill_(INF)
    with opt.swapped(), reference.swapped():
        assert_follows(opt, reference)
    assert_follows(opt, reference)
    assert opt.skipped_steps == 0


def test_a_skipped_step_does_not_go_on_after_the_closure():
    opt, reference = twins(Averaging)
    assert opt.step(lambda: setattr(p := parameters_of(opt)[1], "grad", torch.full_like(p, INF)) or 3.0) == 3.0
    assert (opt.total, opt.skipped_steps) == (reference.total, 1)


def test_it_gets_the_parameters_in_the_form_that_they_were_given_in_and_may_regroup_them():
    def by_name(pairs):
        named = dict(pairs)
        return AdamW([{"params": [named["b"]], "lr": 0.5}, {"params": [named["a"]]}])

    params = random_parameters("cpu", BF16, [(3,), (4,), (5,)])
    opt = mpt.MasterOptimizer(by_name, zip("abc", params, strict=True))
    reference = by_name(zip("abc", in_fp32(params), strict=True))
    train_both(opt, reference, 0, 1)
    assert_follows(opt, reference)
    assert len(opt.state_dict()["state"]) == 2
    with pytest.raises(ValueError, match="did not give it"):
        mpt.MasterOptimizer(lambda _: AdamW(params), params)


def test_a_gradient_that_is_kept_outside_the_state_is_not_overwritten():
    class Late(SGD):
        last = None

        def step(self):
            grads = [p.grad.data for p in parameters_of(self)]
            for p, grad in zip(parameters_of(self), self.last or grads, strict=True):
                p.data.sub_(grad)
            self.last = grads

    opt, reference = twins(Late)
    train_both(opt, reference, 0, 1, 2)
    assert_follows(opt, reference)


def test_the_state_is_empty_as_long_as_the_inner_optimizers_and_clearing_it_keeps_the_masters():
    opt, reference = twins(AdamW)
    opt.step()
    opt.load_state_dict(opt.state_dict())
    assert not opt.state
    train_both(opt, reference, 0)
    for each in (opt, reference):
        each.state.clear()
    train_both(opt, reference, 1)
    assert_follows(opt, reference)


def move_values(opt):
    for entry in opt.state.values():
        entry.update({key: value.clone() for key, value in entry.items()})


def move_data(opt):
    for entry in opt.state.values():
        for value in entry.values():
            value.data = value.data.clone()


def move_state(opt):
    opt.state = {p: {key: value.clone() for key, value in entry.items()} for p, entry in opt.state.items()}


@cases("dtype", {"bf16": BF16, "fp32": FP32})
@cases("move", {"values": move_values, "data": move_data, "state": move_state})
def test_an_offloader_leaves_nothing_behind(move, dtype):
    opt, reference = twins(AdamW, dtype)
    train_both(opt, reference, 0, 1)
    entries = (*opt.state.values(), *opt._widened.values())
    memory = [weakref.ref(value.untyped_storage()) for entry in entries for value in entry.values() if value.ndim]
    del entries
    gc.disable()
    try:
        move(opt)
        assert [each() for each in memory] == [None] * len(memory)
    finally:
        gc.enable()
    train_both(opt, reference, 2)
    assert_follows(opt, reference)


def test_a_sparse_gradient_is_refused_with_advice_that_helps():
    opt = mpt.MasterOptimizer(torch.optim.SparseAdam, [p := parameter([1.0], "cpu", BF16)])
    p.grad = torch.ones_like(p).to_sparse()
    with pytest.raises(TypeError, match="in fp32 with an optimizer of its own"):
        opt.step()


@pytest.mark.thorough
def test_schedule_free_evaluates_and_trains_on():
    from schedulefree import AdamWScheduleFree

    opt, reference = twins(AdamWScheduleFree)
    for seeds in ((0, 1, 2), (3,)):
        opt.train(), reference.train()
        train_both(opt, reference, *seeds)
        opt.eval(), reference.eval()
        assert_follows(opt, reference)


@pytest.mark.thorough
def test_transformers_schedule_reads_adafactors_learning_rate():
    from transformers.optimization import Adafactor, AdafactorSchedule

    params = random_parameters("cpu", BF16)
    opt, reference = mpt.MasterOptimizer(Adafactor, params), Adafactor(in_fp32(params))
    ours, theirs = AdafactorSchedule(opt), AdafactorSchedule(reference)
    train_both(opt, reference, 0)
    assert ours.get_lr() == theirs.get_lr() != [0.0]


class Curious(SGD):
    """Of another library: it calls the closure itself, and has methods that look at the gradients."""

    def step(self, closure=None):
        loss = closure and closure()
        super().step()
        return loss

    def zero_grad(self, set_to_none=True):
        super().zero_grad(set_to_none)

    def largest(self):
        return max(p.grad.max().item() for p in parameters_of(self))

    def halve(self):
        for p in parameters_of(self):
            p.grad.data.mul_(0.5)

    def guess(self):
        for p in parameters_of(self):
            p.grad = torch.ones_like(p)


def test_a_method_that_reads_the_sums_leaves_them_for_the_step():
    params = [parameter([1.0], "cpu", BF16, grad=grad) for grad in (0.25, 0.0)]
    opt = mpt.MasterOptimizer(Curious, params, lr=1.0, weight_decay=0.5)
    opt.accumulate()
    assert opt.largest() == 0.25
    opt.step(), opt.step()
    assert [p.item() for p in params] == [0.25, 0.5]


def test_sam_takes_each_of_its_gradients_from_sums():
    p, opt, backward = sam_at_one()
    p.grad = None
    for half in (opt.first_step, opt.second_step):
        for _ in range(2):
            backward(0.5)
            opt.accumulate()
        half()
    assert opt.master_weights(p).item() == pytest.approx(0.85)


@pytest.mark.parametrize(("method", "grad"), [("halve", 0.25), ("guess", None)])
def test_a_method_that_only_edits_the_gradients_gets_a_warning(method, grad):
    opt = mpt.MasterOptimizer(Curious, [parameter([1.0], "cpu", BF16, grad=grad)], lr=1.0)
    with pytest.warns(RuntimeWarning, match=rf"{method}\(\) edits gradients"):
        getattr(opt, method)()


def test_its_own_zero_grad_leaves_the_record_of_the_last_step():
    opt = mpt.MasterOptimizer(Curious, [parameter([1.0], "cpu", BF16, grad=INF)], lr=1.0)
    opt.step()
    opt.zero_grad()
    assert (opt.step_skipped.item(), opt.grad_norm.item()) == (True, INF)


@pytest.mark.parametrize("grad", [0.25, INF])
def test_weights_that_the_closure_writes_stay_written(grad):
    used, unused = (parameter([1.0], "cpu", BF16) for _ in "ab")
    opt = mpt.MasterOptimizer(Curious, [used, unused], lr=1.0)

    def closure():
        used.data.fill_(3.0), unused.data.fill_(5.0)
        used.grad = torch.full_like(used, grad)

    opt.step(closure)
    assert (used.item(), unused.item()) == (3.0 if grad == INF else 2.75, 5.0)


def test_a_closure_that_only_measures_the_loss_leaves_the_sums():
    class Probing(SGD):
        def step(self, closure):
            closure(), closure(backward=False)
            super().step()

    opt = mpt.MasterOptimizer(Probing, [p := parameter([1.0], "cpu", BF16)], lr=1.0)
    opt.step(lambda backward=True: backward and ((p / 4).sum().backward(), opt.accumulate()))
    p.grad = torch.full_like(p, 0.5)
    opt.step(lambda backward=True: None)
    assert p.item() == 0.25


def test_sums_that_a_method_has_read_take_no_more_gradients():
    _, opt, backward = sam_at_one()
    opt.accumulate()
    opt.second_step()
    backward()
    with pytest.raises(RuntimeError, match="the optimizer's zero_grad"):
        opt.accumulate()


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("by_closure", [False, True])
@cases("clear", {"zeros": lambda p: p.grad.data.zero_(), "none": lambda p: setattr(p, "grad", None)})
def test_gradients_that_the_inner_optimizer_clears_by_hand_are_cleared(clear, by_closure, summed):
    class ByHand(Sam):
        def first_step(self):
            (p,) = parameters_of(self)
            self.state[p]["old"] = p.data.clone()
            p.data.add_(self.rho * p.grad.sign())
            clear(p)

    opt = mpt.MasterOptimizer(ByHand, [p := parameter([1.0], "cpu", BF16)], lr=0.1)

    def closure():
        (p.square() / 2).sum().backward()
        return summed and opt.accumulate()

    closure()
    opt.step(closure) if by_closure else (opt.first_step(), closure(), opt.second_step())
    assert opt.master_weights(p).item() == pytest.approx(0.85)


def test_a_skipped_step_goes_on_to_undo_a_move_through_data():
    class Ahead(SGD):
        def step(self, closure=None):
            parameters_of(self)[0].data.add_(1)
            closure()
            parameters_of(self)[0].data.sub_(1)
            super().step()

    opt = mpt.MasterOptimizer(Ahead, [p := parameter([1.0], "cpu", BF16, grad=INF)], lr=1.0)
    opt.step(lambda: None)
    assert (p.item(), opt.skipped_steps) == (1, 1)


def test_a_backward_pass_that_is_not_the_closures_is_refused():
    class Storing(SGD):
        def step(self, closure=None):
            (closure or backward)()
            super().step()

    def backward():
        (p / 4).sum().backward()

    opt = mpt.MasterOptimizer(Storing, [p := parameter([1.0], "cpu", BF16)], lr=1.0)
    with pytest.raises(RuntimeError, match=r"pass that function as step\(closure\)"):
        opt.step()
    opt.zero_grad()
    opt.step(backward)
    assert p.item() == 0.75
