"""Other tools' checkpoints go on as their authors do, or are refused or warned about."""

import copy
import warnings
from functools import partial
from pathlib import Path

import pytest
import timm.optim
import torch

import mpt
from tests.helpers import BF16, assert_same_bits, cases, parameters_of, snapshot, through_a_file
from tests.optim.foreign_runs import SAVED_AT, run, starts, weights_of

pytestmark = pytest.mark.filterwarnings("error:the checkpoint seems")

STORED = torch.load(Path(__file__).parents[1] / "data/foreign/checkpoints.pt", weights_only=True)
COMMON = {"lr": 0.02, "weight_decay": 0.1}
MATRICES = [(12, 4), (4, 12)]
# Errors are relative to the distance that the author's steps went. A step of 0.02 rounds a weight of 1 by 6e-8 on each
# side. Muon's iteration runs in bf16, where another order of operations changes the update by a few percent.
FP32_ERROR, MUON_ERROR = 1e-5, 0.05


def recorded(theirs, steps=3):
    """As tests/data/foreign/make.py stores a run."""
    run(theirs, range(SAVED_AT))
    record = {"checkpoint": through_a_file(theirs.state_dict()), "before": weights_of(theirs), "steps": steps}
    run(theirs, range(SAVED_AT, SAVED_AT + steps))
    return record | {"after": weights_of(theirs), "shapes": [p.shape for p in parameters_of(theirs)]}


def saved_weights(record):
    parts = record["before"].split([torch.Size(shape).numel() for shape in record["shapes"]])
    return [part.reshape(shape).clone() for part, shape in zip(parts, record["shapes"], strict=True)]


def resumed(record, build):
    opt = build(list(map(torch.nn.Parameter, saved_weights(record))))
    opt.load_state_dict(record["checkpoint"])
    return opt


def distance(record, weights):
    return float((weights - record["after"]).norm() / (record["after"] - record["before"]).norm())


def error(record, opt):
    run(opt, range(SAVED_AT, SAVED_AT + record["steps"]))
    return distance(record, weights_of(opt))


def muon_and_adamw(params):
    return mpt.Muon([{"params": params[:2]}, {"params": params[2:], "use_muon": False}])


LOADERS = {
    "bnb Adam": mpt.Adam,
    "bnb AdamW8bit": mpt.AdamW,
    **{f"bnb {name}{bits}": getattr(mpt, name) for name in ("Lion", "SGD", "RMSprop") for bits in ("", "8bit")},
    "lion-pytorch": mpt.Lion,
    "reference Muon": partial(mpt.Muon, matrices="batch", nesterov=False, ns_steps=1, adjust_lr_fn="match_rms_adamw"),
    "reference Muon with Adam": muon_and_adamw,
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_stored_checkpoint_goes_on(name):
    record = copy.deepcopy(STORED[name])
    opt = resumed(record, LOADERS[name])
    torch.testing.assert_close(record["checkpoint"]["state"], STORED[name]["checkpoint"]["state"], rtol=0, atol=0)
    assert record["checkpoint"]["param_groups"] == STORED[name]["checkpoint"]["param_groups"]
    again = resumed(record | {"checkpoint": through_a_file(opt.state_dict())}, LOADERS[name])
    assert error(record, opt) == error(record, again) < (MUON_ERROR if "Muon" in name else FP32_ERROR)


def test_the_reference_muons_adam_group_goes_on_to_fp32s_precision():
    record = STORED["reference Muon with Adam"]
    error(record, opt := resumed(record, muon_and_adamw))
    assert distance({key: record[key][-5:] for key in ("before", "after")}, weights_of(opt)[-5:]) < FP32_ERROR


def test_bitsandbytes_older_layout_goes_on():
    """It did not wrap its tensors."""
    record = copy.deepcopy(STORED["bnb AdamW8bit"])
    for state in record["checkpoint"]["state"].values():
        state.update(state.pop("__bnb_optimizer_quant_state__"))
    assert error(record, resumed(record, mpt.AdamW)) < FP32_ERROR


# The moments are rounded once more: to 8 significant bits in bf16, and to about 5 in a code.
@cases(("dtype", "bound"), {"fp32": (torch.float32, FP32_ERROR), "bf16": (BF16, 2**-8), "int8": (torch.int8, 2**-5)})
def test_it_goes_on_in_a_bf16_model_with_any_state(dtype, bound):
    record = STORED["bnb AdamW8bit"]
    model = torch.nn.ParameterList(saved_weights(record)).to(BF16)
    opt = mpt.AdamW(model.parameters(), state_dtype=dtype)
    opt.load_master_state_dict(model, {str(index): each for index, each in enumerate(saved_weights(record))})
    opt.load_state_dict(record["checkpoint"])
    assert error(record, opt) < bound


def timm_muon(params, **options):
    return timm.optim.Muon([{"params": params[:2]}, {"params": params[2:]}], **COMMON, **options)


@cases(
    ("theirs", "ours", "bound"),
    {
        "Lion": (partial(timm.optim.Lion, **COMMON), mpt.Lion, FP32_ERROR),
        "Lamb": (partial(timm.optim.Lamb, **COMMON), partial(mpt.Lamb, max_grad_norm=1.0), FP32_ERROR),
        "AdamW": (partial(timm.optim.AdamWLegacy, **COMMON), mpt.Adam, FP32_ERROR),
        "idle option": (
            partial(timm.optim.AdamWLegacy, lr=0.02, weight_decay=0, corrected_weight_decay=True),
            mpt.AdamW,
            FP32_ERROR,
        ),
        "SGDW without decay": (partial(timm.optim.SGDW, lr=0.02, momentum=0.9), mpt.SGD, FP32_ERROR),
        "Muon": (timm_muon, muon_and_adamw, MUON_ERROR),
        "Muon's options": (partial(timm_muon, ns_steps=7, adjust_lr_fn="rms_to_rms"), muon_and_adamw, MUON_ERROR),
    },
)
def test_timms_checkpoint_goes_on(theirs, ours, bound):
    opt = theirs(starts([*MATRICES, (5,)]))
    torch.optim.lr_scheduler.StepLR(opt, 100)  # for its key in the groups
    record = recorded(opt)
    assert error(record, resumed(record, ours)) < bound


def test_timms_muon_goes_on_flattening_filters():
    record = recorded(timm.optim.Muon(starts([(8, 2, 3, 3)]), **COMMON))
    assert error(record, resumed(record, partial(mpt.Muon, matrices="batch"))) < MUON_ERROR


def as_apex(record, **options):
    """apex cannot run here. This is the layout that its source writes, around the numbers of the same rule."""
    (group,), states = record["checkpoint"]["param_groups"], record["checkpoint"]["state"]
    group = {key: group[key] for key in ("params", "lr", "betas", "eps", "weight_decay")}
    states = {index: {key: state[key] for key in ("exp_avg", "exp_avg_sq")} for index, state in states.items()}
    groups = [group | {"bias_correction": True, "step": SAVED_AT} | options]
    return record | {"checkpoint": {"state": states, "param_groups": groups}}


@cases("step", {"plain": SAVED_AT, "capturable": torch.tensor([SAVED_AT], dtype=torch.int32)})
def test_apexs_fused_adam_goes_on(step):
    record = as_apex(recorded(torch.optim.AdamW(starts(MATRICES), **COMMON)), step=step)
    opt = resumed(record, mpt.AdamW)
    assert error(record, opt) < FP32_ERROR
    resumed(record | {"checkpoint": opt.state_dict()}, mpt.AdamW)


def test_apexs_fused_adam_with_l2_goes_on_with_a_warning():
    record = as_apex(recorded(torch.optim.Adam(starts(MATRICES), **COMMON)))
    with pytest.warns(UserWarning, match="adam_w_mode"):
        assert error(record, resumed(record, mpt.Adam)) < FP32_ERROR


def test_apexs_fused_lamb_goes_on():
    theirs = timm.optim.Lamb(starts(MATRICES), lr=0.02, weight_decay=0, always_adapt=True)
    record = as_apex(recorded(theirs), grad_averaging=True, max_grad_norm=1.0)
    assert error(record, resumed(record, partial(mpt.Lamb, max_grad_norm=1.0, always_adapt=True))) < FP32_ERROR


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8", "Adam8bit"])
def test_torchaos_checkpoint_goes_on(name):
    kind = getattr(pytest.importorskip("torchao.optim"), name)
    theirs = kind(starts([(64, 64), (5,)]), betas=(0.5, 0.75), **COMMON)  # exact in fp32, where it takes their powers
    with torch.compiler.set_stance("force_eager"):
        record = recorded(theirs, steps=1)
    assert type(record["checkpoint"]["state"][0]["exp_avg"]) is not torch.Tensor
    assert error(record, resumed(record, mpt.AdamW if "AdamW" in name else mpt.Adam)) < FP32_ERROR


def stored(name, **options):
    record = copy.deepcopy(STORED[name])
    record["checkpoint"]["param_groups"][0].update(options)
    return record


def live(kind, shapes=MATRICES, **options):
    return lambda: recorded(kind(starts(shapes), **options))


def with_bitsandbytes_tensor(key, edit):
    record = stored("bnb AdamW8bit")
    tensors = record["checkpoint"]["state"][0]["__bnb_optimizer_quant_state__"]
    tensors[key] = edit(tensors.get(key))
    return record


def with_state(name, edit):
    record = stored(name)
    record["checkpoint"]["state"] = edit(record["checkpoint"]["state"])
    return record


def reference_muon_with_filters():
    record = with_state("reference Muon", lambda s: s | {0: {"momentum_buffer": torch.ones(12, 4, 1, 1)}})
    del record["checkpoint"]["state"][1], record["checkpoint"]["param_groups"][0]["params"][1]
    return record | {"shapes": [(12, 4, 1, 1)], "before": torch.ones(48)}


def test_one_scale_for_2048_elements_is_read_as_older_bitsandbytes_wrote_it():
    old, new = (with_bitsandbytes_tensor("absmax1", lambda x, n=n: x[:1].repeat(n)) for n in (1, 2))
    assert_same_bits(snapshot(resumed(old, mpt.AdamW)), snapshot(resumed(new, mpt.AdamW)))


def apex_adam(**options):
    return as_apex(recorded(torch.optim.AdamW(starts(MATRICES))), **options)


@cases(
    ("make", "ours", "culprit"),
    {
        "bnb LAMB": (partial(stored, "bnb LAMB"), mpt.AdamW, "bitsandbytes' LAMB"),
        "bnb LARS": (partial(stored, "bnb LARS"), mpt.SGD, "LARS"),
        "bnb Adagrad": (partial(stored, "bnb Adagrad"), mpt.RMSprop, "Adagrad"),
        "bnb AdEMAMix": (partial(stored, "bnb AdEMAMix"), mpt.AdamW, "AdEMAMix"),
        "bnb SGD": (partial(stored, "bnb SGD"), mpt.Lion, "into mpt.SGD"),
        "bnb Lion": (partial(stored, "bnb Lion8bit"), mpt.SGD, "into mpt.Lion"),
        "scales": (partial(with_bitsandbytes_tensor, "absmax2", lambda x: x.repeat(2)), mpt.AdamW, "each block"),
        "order": (partial(with_bitsandbytes_tensor, "state1", lambda x: x.t().contiguous().t()), mpt.AdamW, "contig"),
        "apex": (partial(apex_adam, bias_correction=False), mpt.AdamW, "apex.*bias_correction=False"),
        "caution": (live(timm.optim.AdamWLegacy, caution=True), mpt.AdamW, "timm.*caution=True"),
        "Lion's caution": (live(timm.optim.Lion, caution=True), mpt.Lion, "caution=True"),
        "trust_clip": (live(timm.optim.Lamb, trust_clip=True), mpt.Lamb, "trust_clip=True"),
        "Lamb into AdamW": (live(mpt.Lamb), mpt.AdamW, "another kind"),
        "RMSpropTF": (live(timm.optim.RMSpropTF), mpt.RMSprop, "RMSpropTF"),
        "RAdam": (live(torch.optim.RAdam), mpt.Adam, "RAdam"),
        "SGDW": (live(timm.optim.SGDW, momentum=0.9, **COMMON), mpt.SGD, "weight_decay"),
        "mixed group": (live(timm.optim.Muon, [(4, 4), (4,)]), partial(mpt.Muon, use_muon=False), "split that group"),
        "NAdamW in Muon": (live(timm.optim.Muon, [(4,)], nesterov=True), partial(mpt.Muon, use_muon=False), "nesterov"),
        "preset": (live(timm.optim.Muon, ns_coefficients="polar_express"), mpt.Muon, "ns_coefficients"),
        "no gain": (live(timm.optim.Muon, adjust_lr_fn=None), mpt.Muon, "adjust_lr_fn"),
        "matrices": (partial(stored, "reference Muon"), partial(mpt.Muon, matrices="flatten"), "matrices='batch'"),
        "sorted": (
            partial(with_state, "reference Muon", lambda s: {0: s[1], 1: s[0]}),
            LOADERS["reference Muon"],
            "sort",
        ),
    },
)
def test_another_rule_is_refused_and_nothing_changes(make, ours, culprit):
    record = make()
    opt = ours(starts(record["shapes"]))
    before, groups = snapshot(opt), opt.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=culprit):
        opt.load_state_dict(record["checkpoint"])
    assert_same_bits(snapshot(opt), before)
    assert opt.state_dict()["param_groups"] == groups


@cases(
    ("make", "ours", "culprit"),
    {
        "clip": (live(timm.optim.Lamb), mpt.Lamb, "max_grad_norm=1.0"),
        "L2": (live(torch.optim.Adam, **COMMON), mpt.AdamW, "decoupled_weight_decay=False"),
        "dampening": (partial(stored, "bnb SGD", betas=(0.9, 0.1)), mpt.Lion, "dampening"),
        "percentile": (partial(with_bitsandbytes_tensor, "gnorm_vec", lambda _: torch.ones(100)), mpt.Adam, "percent"),
        "filters": (reference_muon_with_filters, partial(mpt.Muon, matrices="flatten"), "scale lr"),
        "unknown key": (partial(stored, "lion-pytorch", gamma=0.5), mpt.Lion, "gamma"),
        "one rank": (partial(with_state, "reference Muon", lambda s: {0: s[0]}), LOADERS["reference Muon"], "ranks"),
    },
)
def test_a_doubt_gets_a_warning(make, ours, culprit):
    record = make()
    with pytest.warns(UserWarning, match=culprit):
        assert resumed(record, ours).state


def test_a_users_rule_takes_a_checkpoint_that_the_built_in_ones_refuse():
    class Cautious(mpt.AdamW):
        hyperparameters = mpt.AdamW.hyperparameters | {"caution": False}

    class Relative(mpt.Adam):
        rule = staticmethod(lambda *args: mpt.Adam.rule(*args))

    assert resumed(live(timm.optim.AdamWLegacy, caution=True)(), Cautious).param_groups[0]["caution"]
    assert resumed(live(torch.optim.RAdam)(), Relative).state


# Left out: those that need other packages, a compiler, second derivatives, sparse gradients or a closure.
TIMMS = timm.optim.list_optimizers(exclude_filters=["fused*", "bnb*", "*kron*", "adahessian"])
AUTHORS = {f"timm {name}": partial(timm.optim.create_optimizer_v2, opt=name, **COMMON) for name in TIMMS}
AUTHORS |= {
    f"torch {name}": partial(kind, **({"lr": 0.02} if name == "Rprop" else COMMON))
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}
KINDS = ("SGD", "Adam", "AdamW", "Lion", "Lamb", "RMSprop", "Muon", "Adafactor", "Prodigy", "AdamWScheduleFree")


@pytest.mark.thorough
@pytest.mark.parametrize("author", AUTHORS)
def test_no_checkpoint_of_torch_or_timm_goes_on_by_another_rule_in_silence(author):
    record = recorded(AUTHORS[author](starts(MATRICES)))
    for kind in KINDS:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "the checkpoint seems")
            try:
                opt = resumed(record, getattr(mpt, kind))
            except (ValueError, UserWarning):
                continue
        assert error(record, opt) < (MUON_ERROR if kind == "Muon" else FP32_ERROR), kind
