"""`ema_weights()` lends the averages to the model, and nothing mistakes them for its weights."""

import pytest
import torch

from tests.helpers import (
    assert_equal,
    assert_same_bits,
    cases,
    snapshot,
    train,
)
from tests.optim.test_averages import averaged, averages


def test_the_model_holds_the_averages_in_the_block_and_every_bit_is_back_after_an_error():
    model, opt = averaged()
    train(opt, 0, 1)
    before, expected = snapshot(opt), averages(model, opt)
    with pytest.raises(ZeroDivisionError), opt.ema_weights():  # noqa: PT012
        for p, average in zip(model, expected, strict=True):
            assert_equal(p, average.bfloat16())
        raise ZeroDivisionError
    assert_same_bits(snapshot(opt), before)
    train(opt, 2)


@cases(
    "call",
    {
        "step": lambda model, opt: opt.step(),
        "in_backward": lambda model, opt: opt.in_backward().__enter__(),
        "nested": lambda model, opt: opt.ema_weights(),
        "read": lambda model, opt: opt.master_state_dict(model),
        "write": lambda model, opt: opt.set_master_weights(model[1], torch.ones(3)),
        "load": lambda model, opt: opt.load_state_dict(opt.state_dict()),
    },
)
def test_the_block_refuses_what_would_take_the_averages_for_the_weights(call):
    model, opt = averaged()
    train(opt, 0)
    before = snapshot(opt)
    with pytest.raises(RuntimeError, match="outside ema_weights"), opt.ema_weights():
        call(model, opt)
    assert_same_bits(snapshot(opt), before)
