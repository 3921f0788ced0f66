"""What the host does around the kernels: uploads, several devices, graph capture and torch.compile."""

import contextlib

import pytest
import torch

import mpt
from mpt.engine import transfer
from mpt.engine.plan import Plan
from mpt.engine.settings import GroupSettings, StepSettings
from mpt.engine.status import StepStatus
from mpt.kernels import launches
from mpt.kernels.tables import GroupSetting, StepSetting
from tests.helpers import BF16, INF, assert_equal, assert_same_bits, assert_ulps, parameter, snapshot


@pytest.fixture
def uploads(monkeypatch):
    sent, send = [], transfer.send
    monkeypatch.setattr(transfer, "send", lambda host, target: (sent.append(host.copy()), send(host, target))[1])
    return sent


def test_tables_are_sent_only_when_they_change(uploads):
    p = parameter([1.0], "cpu", grad=1.0)
    opt = mpt.SGD([p], lr=0.25)
    opt.step()
    counts, kept = [], p.grad
    for change in (lambda: None, lambda: opt.param_groups[0].update(lr=0.5), lambda: setattr(p, "grad", kept * 2)):
        uploads.clear()
        change()
        opt.step()
        counts.append(len(uploads))
    assert counts == [0, 1, 1]
    assert_equal(p, 1 - 0.25 - 0.25 - 0.5 - 1.0)


class Graph:
    """A CUDA graph's semantics on the CPU: capture records uploads and launches, and replay runs them."""

    def __init__(self, monkeypatch):
        self.nodes, self.monkeypatch = [], monkeypatch

    @contextlib.contextmanager
    def capture(self):
        def send(host, target):
            staged = torch.from_numpy(host.copy())
            self.nodes.append(lambda: target.copy_(staged))
            return staged

        with self.monkeypatch.context() as patch, launches.observed(lambda launch: self.nodes.append(launch.run)):
            patch.setattr(transfer, "is_capturing", lambda device: True)
            patch.setattr(transfer, "send", send)
            yield

    def replay(self):
        for node in self.nodes:
            node()


@pytest.mark.backends("cpu", "emulator")
def test_a_captured_step_keeps_a_tensor_lr_live_and_its_own_gradients(monkeypatch):
    p, lr = parameter([1.0], "cpu", grad=0.0), torch.tensor(0.1)
    opt, graph, eager_grad = mpt.SGD([p], lr=lr), Graph(monkeypatch), p.grad
    opt.step()
    p.grad = captured_grad = torch.ones(1)
    with graph.capture():
        opt.step()
    assert_equal(p, 1.0)

    graph.replay()
    p.grad = eager_grad
    opt.step()
    lr.fill_(0.01)
    graph.replay()
    opt.step()  # the host's table has not changed since the last eager step, but the device's has
    assert_ulps(p, 0.89, 2)
    assert (opt.state[p]["step"], captured_grad) == (5, 1)


def test_binding_during_capture_is_an_error(monkeypatch):
    p = parameter([1.0], "cpu", grad=1.0)
    opt = mpt.SGD([p])
    with Graph(monkeypatch).capture(), pytest.raises(RuntimeError, match="one eager step first"):
        opt.step()
    assert not opt.state


def test_parts_on_several_devices_share_norm_skip_and_blame(monkeypatch):
    """`cpu` and `cpu:0` are different keys, so the engine treats them as two devices."""
    params = [parameter([1.0], "cpu", grad=g) for g in (3.0, 4.0, 12.0)]

    def on_two(entries, *rest):
        plan = Plan([entries[0], entries[1]._replace(device=torch.device("cpu", 0)), entries[2]], *rest)
        plan.entries = entries
        return plan

    monkeypatch.setattr("mpt.optim.parameters.Plan", on_two)
    opt = mpt.SGD(params, lr=1.0, max_grad_norm=6.5)
    opt.step()
    assert len(opt._stepper.status.counts) == 2
    assert (opt.grad_norm, [p.item() for p in params]) == (13, [-0.5, -1.0, -5.0])
    before = snapshot(opt)
    params[1].grad.fill_(INF)
    opt.step()
    assert_same_bits(snapshot(opt), before)
    assert (opt.skipped_steps, opt.nonfinite_parameters()) == (1, [1])


def test_the_record_of_skips_moves_with_the_model():
    status = StepStatus({}, {}).moved_to([torch.device("cpu")], 1)
    status.counts[torch.device("cpu")].fill_(3)
    moved = status.moved_to([torch.device("cpu", 0)], 4)
    assert (moved.skips(), moved.at_fault()) == (3, [0])


def test_the_settings_have_the_fields_of_their_tables():
    assert [name.upper() for name in StepSettings._fields] == [each.name for each in StepSetting][:-1]
    assert [name.upper() for name in GroupSettings._fields[:-1]] == [each.name for each in GroupSetting][:-1]


def test_step_is_opaque_inside_compiled_code():
    def run(wrap):
        torch.manual_seed(0)
        model = mpt.cast_model(torch.nn.Linear(8, 8), BF16)
        opt, scaler = mpt.AdamW(model.parameters(), max_grad_norm=0.1), mpt.LossScaler(init_scale=4.0)

        def iteration(x, scaled):
            loss = model(x).float().square().mean()
            if scaled:
                scaler.scale(loss).backward()
                scaler.step(opt)
                scaler.update()
            else:
                loss.backward()
                opt.step()
            opt.zero_grad()

        iteration = wrap(iteration)
        for step in range(6):
            opt.param_groups[0]["lr"] = 0.1 / (1 + step)
            iteration(torch.randn(4, 8, dtype=BF16), step % 2 == 1)
        return snapshot(opt)

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    assert_same_bits(run(lambda function: torch.compile(function, backend=backend)), run(lambda function: function))
    assert 1 <= len(graphs) <= 2  # the forward pass of each branch, and no recompilation for a new lr


def test_a_scaler_cannot_be_first_used_during_capture(monkeypatch):
    with Graph(monkeypatch).capture(), pytest.raises(RuntimeError, match="eager iteration first"):
        mpt.LossScaler().scale(torch.ones(()))
