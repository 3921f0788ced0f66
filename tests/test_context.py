"""`MixedPrecisionContext`: the explicit workflow, the fused step, and checkpoints."""

import copy
import weakref
from pathlib import Path

import pytest
import torch

import mpt
from mpt.kernels import launches
from tests.helpers import BF16, FP16, FP32, INF, NAN, assert_equal, assert_same_bits, assert_ulps, cases, host_logic
from tests.helpers import through_a_file as saved

SCALE = 8.0


def context_of(device="cpu", dtype=FP16, parameters=None, **settings):
    parameters = parameters or {"a": torch.ones(2), "b": torch.ones(3)}
    context = mpt.MixedPrecisionContext(mpt.MixedPrecisionConfig(dtype, **{"init_scale": SCALE} | settings))
    context.initialize({name: tensor.to(device) for name, tensor in parameters.items()})
    return context


def half(*values, device="cpu"):
    return torch.tensor(values, dtype=FP16, device=device)


def weights(context):
    getters = {"master": context.get_master_weights, "working": context.get_working_weights}
    names = context.parameter_names
    return {f"{kind} {name}": get(name).detach().clone() for kind, get in getters.items() for name in names}


def explicit_step(context, grads, learning_rate):
    ok, unscaled = context.prepare_gradients_for_update(grads)
    if ok:
        context.update_master_weights(unscaled, learning_rate)
        context.cast_weights()
    return ok


each_workflow = cases("step", {"fused": mpt.MixedPrecisionContext.step, "explicit": explicit_step})


def check_workflows_against_torch(device, dtype):
    initial = {
        "long": torch.randn(8192 + 37),
        "last": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "scalar": torch.randn(()),
        "empty": torch.randn(0, 2),
    }
    fused, explicit = (context_of(device, dtype, initial) for _ in range(2))
    grads = {name: torch.randn(initial[name].shape).to(device, dtype) for name in reversed(initial)}
    before = copy.deepcopy(grads)
    updated = fused.step(grads, 0.25)
    assert (updated.shape, updated.dtype, updated.device, updated.item()) == ((), torch.bool, device, True)
    assert explicit_step(explicit, grads, 0.25) is True
    assert_same_bits(weights(fused), weights(explicit))
    assert_same_bits(grads, before)
    for name, start in initial.items():
        master = start - 0.25 * grads[name].cpu().float() / SCALE  # powers of two, so only the sum rounds
        assert_equal(fused.get_master_weights(name), master)
        assert_equal(fused.get_working_weights(name), master.to(dtype))


def test_both_workflows_give_torchs_bits(device):
    check_workflows_against_torch(device, FP16)


@host_logic
@cases("dtype", {"bf16": BF16, "fp32": FP32})
def test_other_dtypes(device, dtype):
    check_workflows_against_torch(device, dtype)


@each_workflow
def test_an_overflow_skips_and_backs_off_and_clean_steps_grow(device, step):
    context = context_of(device, growth_interval=2)
    scaler, before = context.loss_scaler, weights(context)
    for bad in (INF, NAN):
        assert not step(context, {"a": half(1, 1, device=device), "b": half(1, bad, 1, device=device)}, 1.0)
    assert_same_bits(weights(context), before)
    assert scaler.get_scale() == 2
    for _ in range(2):
        assert step(context, {"a": half(2, 4, device=device)}, 1.0)
    assert context.get_working_weights("a").tolist() == [-1, -3]
    assert (scaler.get_scale(), scaler.total_updates, scaler.skipped_updates) == (4, 4, 2)


def test_the_clip_sees_unscaled_gradients_and_a_shared_one_twice(device):
    context = context_of(device, parameters={"a": torch.zeros(2), "b": torch.zeros(2)})
    grad = half(24, 32, device=device)
    context.step({"a": grad, "b": grad}, torch.tensor(1.0, device=device), max_grad_norm=2**0.5)
    for name in "ab":
        assert_ulps(context.get_master_weights(name), [-0.6, -0.8], 4)
    _, unscaled = context.prepare_gradients_for_update([grad, grad])
    assert unscaled[0] is not unscaled[1]


def test_the_master_is_the_truth_and_names_without_a_gradient_are_left_alone(device):
    context = context_of(device)
    for name in "ab":
        context.get_master_weights(name).fill_(5)
        context.get_working_weights(name).fill_(NAN)
    context.step({"a": half(8, 8, device=device), "b": None}, 1.0)
    assert context.step({}, 1.0)
    assert_equal(context.get_working_weights("a"), 4)
    assert_equal(context.get_working_weights("b"), NAN)
    context.cast_weights()
    assert_equal(context.get_working_weights("b"), 5)


def test_one_tensor_and_updates_too_small_for_fp16():
    context = mpt.MixedPrecisionContext()
    context.initialize(torch.ones(2, dtype=torch.float64))
    ok, grad = context.prepare_gradients_for_update(half(2**-14, 8))
    assert (ok, grad.dtype, grad.tolist()) == (True, FP32, [2**-30, 2**-13])
    for _ in range(8):
        context.update_master_weights(grad, 1.0)
    assert context.get_working_weights().tolist() == [1, 1]
    context.cast_weights()
    assert context.get_working_weights().tolist() == [1, 1 - 2**-10]


def test_gradients_come_back_in_their_form():
    prepare = context_of().prepare_gradients_for_update
    assert prepare(None) == (True, None)
    first, second = prepare(iter([None, half(8)]))[1]
    assert (first, second.item()) == (None, 1)
    assert list(prepare({"b": None, "a": half(8, 8)})[1]) == ["b", "a"]


@each_workflow
def test_a_disabled_scaler_divides_by_one_and_overflows_still_skip(step):
    context = context_of(enabled=False)
    assert not step(context, {"a": half(INF, 1)}, 1.0)
    assert step(context, {"a": half(1, 1)}, 1.0)
    context.load_state_dict(context.state_dict())
    assert_equal(context.get_working_weights("a"), 0)


def test_autograd_notices_a_write_to_the_names_written_only():
    with torch.inference_mode():
        context = context_of()
    a, b = (context.get_working_weights(name).requires_grad_() for name in "ab")
    stale, pending = (a * a).sum(), (b * b).sum()
    context.step({"a": half(8, 8)}, 1.0)
    context.update_master_weights(torch.ones(3), 1.0, "b")
    pending.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    context.cast_weights()
    assert context.get_working_weights("b") is b
    assert b.is_leaf
    assert b.grad.tolist() == [2, 2, 2]


def test_compile_treats_the_calls_as_opaque():
    context = context_of()

    @torch.compile(backend="eager")
    def iteration(grad):
        context.step({"a": grad * 2}, 1.0)
        explicit_step(context, {"a": grad * 2}, 1.0)

    iteration(half(4, 4))
    assert_equal(context.get_working_weights("a"), -1)


def test_launches_do_not_depend_on_the_number_of_tensors():
    seen = []
    context = context_of(parameters={str(k): torch.ones(k) for k in range(50)})
    with launches.observed(lambda launch: seen.append(launch.stage)):
        context.cast_weights()
        assert seen == ["update"]
        context.step({str(k): torch.ones(k, dtype=FP16) for k in range(50)}, 1.0)
    assert seen[1:] == ["measure", "decide", "update", "update_scale"]


def test_a_checkpoint_resumes_exactly(device):
    first, second = context_of(device, growth_interval=2), context_of(device)
    grads = {"a": half(0.3, 0.7, device=device)}
    first.step(grads, 0.1)
    checkpoint, working = first.state_dict(), second.get_working_weights("a")
    first.step(grads, 0.1)
    second.load_state_dict(saved(checkpoint))
    second.step(grads, 0.1)
    assert_same_bits(weights(second), weights(first))
    assert second.loss_scaler.state_dict() == first.loss_scaler.state_dict()
    assert second.get_working_weights("a") is working


def test_a_checkpoint_of_format_1_still_loads():
    context = context_of()
    context.load_state_dict(torch.load(Path(__file__).parent / "data/context-format-1.pt", weights_only=True))
    assert context.get_master_weights("a").tolist() == [1 + 2**-20, -2]
    assert context.get_working_weights("b").tolist() == [3, 4, 5]
    assert (context.loss_scaler.get_scale(), context.loss_scaler.skipped_updates) == (512, 1)


def test_another_dtypes_checkpoint_leaves_the_scaler_alone():
    source = mpt.MixedPrecisionContext(mpt.MixedPrecisionConfig.for_bf16())
    source.initialize({"b": torch.zeros(3), "a": torch.full((2,), 1 + 2**-10)})
    context = context_of()
    context.load_state_dict(source.state_dict())
    assert_equal(context.get_working_weights("a"), 1 + 2**-10)
    assert context.loss_scaler.get_scale() == SCALE


def test_reset_starts_again_and_close_frees_for_good():
    context = context_of()
    scaler, fresh = context.loss_scaler, context.loss_scaler.state_dict()
    assert (context.parameter_count, context.parameter_names) == (5, ["a", "b"])
    assert "5 elements" in repr(context)
    context.load_state_dict(context_of(growth_interval=3).state_dict())
    context.step({"a": half(INF, 1)}, 1)
    context.reset()
    assert (context.is_initialized, context.parameter_count, context.parameter_names) == (False, 0, [])
    assert context.loss_scaler is scaler
    assert scaler.state_dict() == fresh

    context.initialize(torch.ones(2), "a")
    context.step({"a": half(1, 1)}, 1)
    storage = weakref.ref(context.get_master_weights("a").untyped_storage())
    assert storage() is not None
    context.close()
    context.close()
    assert storage() is None
    assert "closed" in repr(context)
    for call in (context.reset, context.__enter__, lambda: context.initialize(torch.ones(1))):
        with pytest.raises(RuntimeError, match="closed"):
            call()


def test_a_weight_too_large_for_fp16_is_named():
    with pytest.warns(UserWarning, match=r"\['b'\].*65504") as caught:
        context_of(parameters={"a": torch.ones(1), "b": torch.tensor([1e5])})
    assert caught[0].filename == __file__
