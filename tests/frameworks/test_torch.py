"""torch's scaler, schedulers and compiler, with the recipes of docs/migrating.md."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler

import mpt
from tests.frameworks.recipes import Net, assert_log, batches, run_recipe
from tests.helpers import BF16, FP16, FP32, Twins, assert_same_bits, cases, random_parameters, snapshot

PAGE = "migrating.md"
each_mode = cases(
    ("dtype", "cast"),
    {
        "bf16-weights": (BF16, True),
        "fp16-weights": (FP16, True),
        "bf16-autocast": (BF16, False),
        "fp16-autocast": (FP16, False),
    },
)


@pytest.fixture(autouse=True)
def forget_compiled_code():
    yield
    torch.compiler.reset()


def start(dtype, cast, *, seed=0, backend=None, torch_scaler=False):
    run = run_recipe(PAGE, "def train_step", dict(model=Net(seed), dtype=dtype, backend=backend))
    if cast:
        run_recipe(PAGE, "mpt.cast_model", run)
    if backend:
        run_recipe(PAGE, "model.compile", run)
    if torch_scaler:
        run["scaler"] = torch.amp.GradScaler("cpu")
    return run


def train(run, data):
    """Checks the log against norms in float64 of what autograd made."""
    norms, squares = [], []
    for p in run["model"].parameters():
        p.register_post_accumulate_grad_hook(lambda p: squares.append(p.grad.double().square().sum().item()))
    log = []
    for batch in data:
        squares.clear()
        scale = run["scaler"].get_scale()
        log.append(run["train_step"](batch))
        norms.append(sum(squares) ** 0.5 / scale)
    return log, norms


def assert_resumes(unbroken, path, *args, **options):
    stopped, resumed = start(*args, **options), start(*args, seed=9, **options)
    train(stopped, batches()[:3])
    run_recipe("checkpoints.md", "torch.save", stopped | {"path": path})
    run_recipe("checkpoints.md", "torch.load", resumed | {"path": path})
    resumed["scheduler"].load_state_dict(stopped["scheduler"].state_dict())
    train(resumed, batches()[3:])
    assert_same_bits(snapshot(resumed["opt"]), snapshot(unbroken["opt"]))
    assert resumed["scaler"].state_dict() == unbroken["scaler"].state_dict()


@each_mode
@cases("compiler", {"eager": None, "compiled": "aot_eager"})
def test_the_recipe_logs_skips_and_resumes(tmp_path, compiler, dtype, cast):
    run = start(dtype, cast, backend=compiler)
    assert_log(*train(run, batches()))
    assert_resumes(run, tmp_path / "run.pt", dtype, cast, backend=compiler)
    eager = start(dtype, cast)
    train(eager, batches())
    assert_same_bits(snapshot(run["opt"]), snapshot(eager["opt"]))


@pytest.mark.slow
def test_the_recipe_runs_under_inductor():
    assert_log(*train(start(BF16, True, backend="inductor"), batches()))


def test_a_compiled_function_may_step_but_not_as_one_graph():
    eager, compiled = start(FP16, True), start(FP16, True)
    compiled["scheduler"].step = torch.compiler.disable(compiled["scheduler"].step)  # or it compiles for each step
    step = torch.compile(compiled["train_step"], backend="aot_eager")
    assert_log([step(batch) for batch in batches()], train(eager, batches())[1])
    assert_same_bits(snapshot(compiled["opt"]), snapshot(eager["opt"]))
    opt = mpt.AdamW(Net().parameters())
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"marked as skipped|disable"):
        torch.compile(lambda: opt.step(), backend="aot_eager", fullgraph=True)()


@cases("cast", {"fp16-weights": True, "fp16-autocast": False})
def test_torchs_scaler_gives_the_same_bits_and_shows_its_skips(tmp_path, cast):
    ours, theirs, log = start(FP16, cast), start(FP16, cast, torch_scaler=True), []
    _, norms = train(ours, batches())
    run_recipe(PAGE, "def scaled_step", theirs)
    for batch in batches():
        with torch.autocast("cpu", FP16):
            loss = theirs["model"](batch)
        theirs["scaler"].scale(loss).backward()
        log.append(theirs["scaled_step"]())
        theirs["scheduler"].step()
        theirs["opt"].zero_grad()
    assert_log(log, norms)
    assert_same_bits(snapshot(theirs["opt"]), snapshot(ours["opt"]))
    assert_resumes(theirs, tmp_path / "run.pt", FP16, cast, torch_scaler=True)


def test_swapping_the_optimizer_alone_follows_torch():
    def run(kind):
        net, scaler = Net(), torch.amp.GradScaler("cpu")
        opt = kind(net.parameters())
        for batch in batches():
            with torch.autocast("cpu", FP16):
                loss = net(batch)
            scaler.scale(loss).backward()
            scaler.unscale_(opt)
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
        return net.state_dict()

    # A hundredth of one update: a weight's last bit can change how autocast rounds it.
    torch.testing.assert_close(run(mpt.AdamW), run(torch.optim.AdamW), rtol=0, atol=1e-5)


@cases("torch_scaler", {"mpt": False, "torch": True})
def test_what_a_scaler_cannot_do_says_so(torch_scaler):
    run = start(FP16, True, torch_scaler=torch_scaler)
    run["scaler"].scale(run["model"](batches()[0])).backward()
    with pytest.raises(ValueError, match=r"FP16 gradients|float16 gradient"):
        run["scaler"].unscale_(run["opt"])
    with pytest.raises(RuntimeError, match=r"[Cc]losure"):
        run["scaler"].step(run["opt"], closure=lambda: None)


SCHEDULES = {
    "one-cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10),
    "cyclic": lambda opt: lr_scheduler.CyclicLR(opt, 0.01, 0.1, step_size_up=2),
    "restarts": lambda opt: lr_scheduler.CosineAnnealingWarmRestarts(opt, 2),
    "plateau": lambda opt: lr_scheduler.ReduceLROnPlateau(opt, patience=1),
    "swa": lambda opt: torch.optim.swa_utils.SWALR(opt, 0.05, anneal_epochs=3),
    "warm-up": lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt, total_iters=2), lr_scheduler.CosineAnnealingLR(opt, 4)], [2]
    ),
}


@pytest.mark.filterwarnings("error")
@cases("schedule", SCHEDULES)
@cases(("name", "options", "dtype"), {"adamw": ("AdamW", {}, BF16), "sgd": ("SGD", {"momentum": 0.5}, FP32)})
def test_schedulers_move_rates_momentum_and_betas_as_in_torch(schedule, name, options, dtype):
    twins = Twins(name, random_parameters("cpu", dtype), lr=0.1, max_grad_norm=1.0, **options)
    schedulers = [schedule(opt) for opt in twins.both]
    first = copy.copy(twins.ours.param_groups[0])
    for _ in range(5):
        twins.train()
        for scheduler in schedulers:
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    twins.check()
    assert twins.ours.param_groups[0]["lr"] != first["lr"]
