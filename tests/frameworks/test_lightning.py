"""Lightning and Fabric, with the recipes of docs/lightning.md."""

import re

import pytest
import torch

import mpt
from tests.frameworks.recipes import DOCS, Net, assert_log, batches, plain_run, run_recipe
from tests.helpers import BF16, FP16, FP32, assert_equal, assert_same_bits, cases, parameter, snapshot, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

# The row of the docs' table, the weights' dtype, autocast's, and whether `cast_model` comes first.
MODES = {
    "bf16-weights": ("bf16 weights", BF16, None, False),
    "bf16-autocast": ("bf16 autocast", FP32, BF16, False),
    "fp16-autocast": ("fp16 autocast", FP32, FP16, False),
    "bf16-cast-model": ("bf16 autocast", BF16, BF16, True),
    "fp16-cast-model": ("fp16 autocast", FP16, FP16, True),
}
each_mode = pytest.mark.parametrize("mode", MODES)


@pytest.fixture(scope="module")
def lightning():
    import lightning  # takes seconds, which collection should not

    return lightning


def options_of(mode, package):
    cell = re.search(rf"^\| {MODES[mode][0]} \| `(.*)` \|$", (DOCS / "lightning.md").read_text("utf-8"), re.MULTILINE)
    options = eval(cell[1], {"mpt": mpt, "device": "cpu", "MixedPrecision": package.plugins.MixedPrecision})
    return {"accelerator": "cpu", **options}


def net_of(mode, seed=0):
    _, weights, _, cast = MODES[mode]
    return mpt.cast_model(Net(seed), weights) if cast else Net(seed)


def expected_of(mode, data):
    return plain_run(*MODES[mode][1:3], data)


def recorder(lightning, log):
    class Recorder(lightning.pytorch.loggers.Logger):
        name = version = "test"

        def log_hyperparams(self, params):
            pass

        def log_metrics(self, metrics, step=None):
            log.append((metrics["grad_norm"], metrics["skipped"]))

    return Recorder()


@pytest.fixture
def module(lightning):
    return run_recipe("lightning.md", "LightningModule", {})["Model"]


@pytest.fixture
def fit(lightning, tmp_path):
    def fit(model, data, options, *, log=None, epochs=1, ckpt_path=None, **more):
        trainer = lightning.Trainer(
            default_root_dir=tmp_path,
            max_epochs=epochs,
            logger=False if log is None else recorder(lightning, log),
            log_every_n_steps=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
            **more,
        )
        trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=None), ckpt_path=ckpt_path)
        return trainer

    return fit


@each_mode
def test_the_trainer_recipe_clips_logs_skips_and_resumes(lightning, module, fit, tmp_path, mode):
    log, path = [], tmp_path / "stopped.ckpt"
    unbroken = fit(module(net_of(mode)), batches(), options_of(mode, lightning.pytorch), log=log)
    expected, norms = expected_of(mode, batches())
    assert_log(log, norms)
    assert_same_bits(snapshot(unbroken.optimizers[0]), snapshot(expected))

    fit(module(net_of(mode)), batches()[:3], options_of(mode, lightning.pytorch)).save_checkpoint(path)
    torch.load(path, weights_only=True)
    resumed = fit(module(net_of(mode, 9)), batches()[3:], options_of(mode, lightning.pytorch), epochs=2, ckpt_path=path)
    assert_same_bits(snapshot(resumed.optimizers[0]), snapshot(expected))
    assert resumed.precision_plugin.state_dict() == unbroken.precision_plugin.state_dict()


def test_accumulation_logs_once_for_each_step(lightning, module, fit):
    log = []
    fit(module(Net()), batches(), options_of("fp16-autocast", lightning.pytorch), log=log, accumulate_grad_batches=2)
    assert [skipped for _, skipped in log] == [0, 1, 0]


@each_mode
def test_manual_optimization_steps_under_autocast_and_another_default_dtype(lightning, module, fit, mode):
    log = []

    class Manual(module):
        automatic_optimization = False

        def training_step(self, batch):
            opt = self.optimizers()
            self.manual_backward(self.net(batch))
            opt.step()
            opt.zero_grad()
            log.append((opt.grad_norm, opt.step_skipped))

    trainer = fit(Manual(net_of(mode)), batches(), options_of(mode, lightning.pytorch))
    expected, norms = expected_of(mode, batches())
    assert_log(log, norms)
    assert_same_bits(snapshot(trainer.optimizers[0]), snapshot(expected))


@cases("precision", {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"})
@cases("framework", {"trainer": "pytorch", "fabric": "fabric"})
def test_swapping_the_optimizer_alone_follows_torch(lightning, module, fit, framework, precision):
    def run(kind):
        net, data = Net(), batches(overflow=precision == "16-mixed")
        opt, options = kind(net.parameters()), {"accelerator": "cpu", "precision": precision}
        if precision == "16-mixed":  # by name, it would become bf16 on a CPU
            plugin = getattr(lightning, framework).plugins.MixedPrecision(precision, "cpu")
            options = {"accelerator": "cpu", "plugins": plugin}

        class Stock(module):
            optimizer_step = lightning.LightningModule.optimizer_step

            def configure_optimizers(self):
                return opt

        if framework == "pytorch":
            fit(Stock(net), data, options, gradient_clip_val=1.0)
            return net.state_dict()
        fabric = lightning.Fabric(**options)
        model, opt = fabric.setup(net, opt)
        for batch in data:
            fabric.backward(model(batch))
            fabric.clip_gradients(model, opt, max_norm=1.0, error_if_nonfinite=False)
            opt.step()
            opt.zero_grad()
        return net.state_dict()

    # A hundredth of one update: a weight's last bit can change how autocast rounds it.
    torch.testing.assert_close(run(mpt.AdamW), run(torch.optim.AdamW), rtol=0, atol=1e-5)


def run_fabric(lightning, mode, data, path, log, seed=0):
    options = {**options_of(mode, lightning.fabric), "loggers": recorder(lightning, log)}
    return run_recipe(
        "lightning.md", "L.Fabric", dict(options=options, net=net_of(mode, seed), batches=data, path=path)
    )


@each_mode
def test_the_fabric_recipe_clips_logs_skips_and_resumes(lightning, tmp_path, mode):
    log, path = [], tmp_path / "stopped.ckpt"
    unbroken = run_fabric(lightning, mode, batches(), tmp_path / "unbroken.ckpt", [])
    run_fabric(lightning, mode, batches()[:3], path, log)
    resumed = run_fabric(lightning, mode, batches()[3:], path, log, seed=9)
    expected, norms = expected_of(mode, batches())
    assert_log(log, norms)
    for run in (unbroken, resumed):
        assert_same_bits(snapshot(run["opt"].optimizer), snapshot(expected))
    assert resumed["state"]["precision"].state_dict() == unbroken["state"]["precision"].state_dict()


def test_fp32_weights_pass_through_fabrics_wrappers(lightning, tmp_path):
    source = run_fabric(lightning, "bf16-weights", batches(), tmp_path / "source.ckpt", [])
    target = run_fabric(lightning, "bf16-weights", [], tmp_path / "target.ckpt", [], seed=9)
    target["opt"].load_master_state_dict(target["model"], source["opt"].master_state_dict(source["model"]))
    for name, value in target["opt"].optimizer.master_state_dict(target["net"]).items():
        assert_equal(value, source["opt"].master_weights(source["net"].get_parameter(name)))


def test_what_cannot_work_says_so(lightning, module, fit, tmp_path):
    mode = "fp16-cast-model"
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        fit(module(net_of(mode)), batches(), options_of(mode, lightning.pytorch), gradient_clip_val=1.0)
    with pytest.raises(TypeError, match="float64"):
        fit(module(Net()), batches(), {"accelerator": "cpu", "precision": "64-true"})
    run = run_fabric(lightning, mode, [], tmp_path / "run.ckpt", [])
    fabric, model, opt = run["fabric"], run["model"], run["opt"]
    fabric.backward(model(batches()[0]))
    with pytest.raises(NotImplementedError, match="Gradient clipping is not implemented"):
        fabric.clip_gradients(model, opt, max_norm=1.0)
    with pytest.raises(TypeError, match="unexpected keyword argument"):
        opt.step(grad_norm=torch.tensor(3.0))
    fabric.strategy.optimizer_step(opt.optimizer, grad_norm=torch.tensor(3.0))
    assert_equal(opt.grad_norm, 3.0)


@pytest.fixture(params=["trainer", "fabric"])
def wrap(request, lightning, module, fit):
    if request.param == "fabric":
        return lightning.Fabric(accelerator="cpu").setup_optimizers
    trainer = fit(module(Net()), batches()[:1], {"accelerator": "cpu"})
    return lambda opt: lightning.pytorch.core.optimizer.LightningOptimizer._to_lightning_optimizer(
        opt, trainer.strategy
    )


def test_settings_reach_the_optimizer_through_a_wrapper(wrap):
    p = parameter([0.0], "cpu", grad=8.0)
    opt = mpt.SGD([p], lr=1.0, max_grad_norm=4.0)
    wrapper = wrap(opt)
    wrapper.max_grad_norm, wrapper.skip_nonfinite = 2.0, False
    wrapper.step()
    assert_equal(p, -2.0)
    assert (opt.skip_nonfinite, wrapper.grad_norm, wrapper.step_skipped) == (False, 8.0, False)
    opt.max_grad_norm = None
    assert wrapper.max_grad_norm is None


def test_checkpoints_pass_through_a_wrapper(wrap):
    source, _ = plain_run(BF16, None, batches())
    opt = mpt.AdamW([parameter(p, "cpu", BF16) for p in source.param_groups[0]["params"]], lr=0.5)
    wrapper = wrap(opt)
    wrapper.load_state_dict(through_a_file(wrap(source).state_dict()))
    assert_same_bits(snapshot(opt), snapshot(source))
    assert wrapper.param_groups is opt.param_groups
    assert opt.param_groups[0]["lr"] == 1e-3


@cases("kind", {"mpt": mpt.LossScaler, "torch": torch.amp.GradScaler})
@cases("dtype", {"fp32": FP32, "fp16": FP16})
def test_a_scaler_steps_a_wrapper(wrap, kind, dtype):
    p = parameter([0.0], "cpu", dtype)
    wrapper, scaler = wrap(mpt.SGD([p], lr=1.0)), kind("cpu", init_scale=4.0)
    for factor in (2.0, torch.inf):
        scaler.scale(factor * p.float().sum()).backward()
        scaler.step(wrapper)
        scaler.update()
        wrapper.zero_grad()
        assert_equal(p, -2.0)
    assert scaler.get_scale() == 2.0
    assert not hasattr(wrapper, "found_inf")


def test_gradients_unscaled_through_a_wrapper_are_not_unscaled_again(wrap):
    p = parameter([0.0], "cpu")
    opt, scaler = mpt.SGD([p], lr=1.0), mpt.LossScaler()
    scaler.scale(2 * p.sum()).backward()
    scaler.unscale_(wrap(opt))
    scaler.step(opt)
    assert_equal(p, -2.0)
