"""What the releases offered keeps working: their stored files, bits, signatures and flags."""

import io
import pickle
import pickletools
import zipfile
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import set_state_dict
from torch.distributed.device_mesh import init_device_mesh

import mpt
from tests import released
from tests.distributed.pool import Pool
from tests.helpers import assert_equal, parameter
from tests.released import DATA, recorded

each_release = pytest.mark.parametrize("release", released.RELEASES)
each_object = pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release, objects in released.OBJECTS.items() for name in objects]
)
each_format = pytest.mark.parametrize("suffix", ["pkl", "pt"])


def stored(release, file):
    return DATA / f"release-{release}" / file


def load(data, suffix):
    return pickle.loads(data) if suffix == "pkl" else torch.load(io.BytesIO(data), weights_only=False)


def dump(thing, suffix):
    if suffix == "pkl":
        return pickle.dumps(thing, protocol=2)
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


def assert_holds(found, expected, where="the object"):
    """Today's code may tell more than the release did, but nothing else."""
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), where
        for key in expected:
            assert_holds(found[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert found == expected, where


def is_noisy(name):
    """Whether it rounds stochastically. The releases drew other noise, as docs/modes.md says."""
    return any(word in name for word in ("eight-bit", "none", "lean"))


def continuation(release, name):
    """The release's own; or, for one that is noisy, today's from the release's checkpoint."""
    if is_noisy(name):
        return released.continued(resumed(name, released.TRAINED[name])[0]) | {"skipped_steps": 2}
    return recorded(release, "objects")[f"{name}, continued"]


def assert_continues_like_the_release(thing, release, name):
    assert_holds(released.facts(thing), recorded(release, "objects")[name])
    assert_holds(released.continued(thing), continuation(release, name))


@each_object
@each_format
def test_a_released_pickle_loads_whole_and_continues_on_the_released_bits(release, name, suffix):
    assert_continues_like_the_release(load(stored(release, f"{name}.{suffix}").read_bytes(), suffix), release, name)


@each_object
@each_format
def test_a_new_pickle_does_too(release, name, suffix):
    make = partial(load, stored(release, f"{name}.pt").read_bytes(), "pt")
    thing = make() if is_noisy(name) else released.OBJECTS[release][name]()
    assert_continues_like_the_release(load(dump(thing, suffix), suffix), release, name)


def resumed(name, make):
    saved, thing = torch.load(stored("4f14ed8", "checkpoints.pt"), weights_only=True)[name], make([])
    for p, weight in zip(released.parameters_of(thing) if saved["weights"] else (), saved["weights"], strict=True):
        p.data.copy_(weight)
    thing.load_state_dict(saved["state_dict"])
    return thing, saved


@pytest.mark.parametrize("name", [name for name in released.TRAINED if not is_noisy(name)])
def test_a_released_checkpoint_continues_on_the_released_bits(name):
    expected = recorded("4f14ed8", "objects")[f"{name}, continued"]
    expected.pop("skipped_steps", None)  # which only a pickle holds
    assert_holds(released.continued(resumed(name, released.TRAINED[name])[0]), expected)


@pytest.mark.parametrize("name", released.CODED)
def test_released_8_bit_codes_keep_their_values(device, name):
    """For torch, which decodes them on loading, and for the kernels, whose next step they alone decide."""
    saved = torch.load(stored("4f14ed8", "codes.pt"), weights_only=True)[name]
    decoded = {key: value for key, value in saved["decoded"].items() if key != "step"}
    (reader := released.CODED[name]()).load_state_dict(saved["state_dict"])
    for key, value in decoded.items():
        assert_equal(reader.state_dict()["state"][0][key], value)

    p = parameter(torch.zeros(2000), device, grad=0.0)
    opt = type(reader)([p], state_dtype=torch.int8)
    opt.load_state_dict(saved["state_dict"])
    opt.param_groups[0].update({"lr": 1.0, "momentum": 1.0, "betas": (0.5, 0.5), "eps": 0.0})
    opt.step()
    m = decoded["momentum_buffer" if name == "sgd" else "exp_avg"]
    expected = -m if name == "sgd" else -m / 1.5 / (decoded["exp_avg_sq"] / 1.5).sqrt()
    torch.testing.assert_close(p.detach().cpu(), expected, atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("name", released.WIDENED)
def test_released_state_that_now_gets_a_wider_format_loads_with_its_values(name):
    opt, saved = resumed(name, released.WIDENED[name])
    state = opt.state[released.parameters_of(opt)[0]]
    for key, value in saved["decoded"].items():
        if key == "exp_avg":  # It is coded anew, since its square has another format.
            assert (state[key] - value).norm() < 0.02 * value.norm()
        else:
            assert torch.equal(state[key].float(), value.float()), key


def globals_in(data, suffix):
    """The module and name of all that a pickle of protocol 2 refers to."""
    if suffix == "pt":
        archive = zipfile.ZipFile(io.BytesIO(data))
        data = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
    return {tuple(argument.split()) for code, argument, _ in pickletools.genops(data) if code.name == "GLOBAL"}


@each_object
@each_format
@pytest.mark.parametrize("origin", ["made today", "loaded from the release"])
def test_a_new_pickle_holds_only_public_classes_torch_and_plain_data(release, name, suffix, origin):
    file = stored(release, f"{name}.pt")
    thing = released.OBJECTS[release][name]() if origin == "made today" else load(file.read_bytes(), "pt")
    public = {(getattr(mpt, each).__module__, each) for each in mpt.__all__}
    found = globals_in(dump(thing, suffix), suffix)
    assert found & public
    plain = ("torch", "collections", "__builtin__", "_codecs")
    assert {each for each in found - public if each[0].partition(".")[0] not in plain} == set()


SHARDED = [(release, name) for release, checkpoints in released.SHARDED.items() for name in checkpoints]


def resume(ranks, release, name):
    mesh = init_device_mesh("cpu", (ranks,)) if ranks else None
    model, opt = released.sharded(released.SHARDED[release][name], mesh)
    state = released.checkpoint_of(model, opt)
    dcp.load(state, checkpoint_id=stored(release, name))
    set_state_dict(model, opt, **state)
    for moment, seeds in {"saved": [], "continued": [3, 4]}.items():
        released.step_sharded(opt, seeds)
        if seeds and is_noisy(name):
            break
        found = released.checkpoint_of(model, opt)
        if not ranks:  # Only a DTensor's remainder is exported as int32.
            states = found["optim_state_dict"]["state"]
            for key in [key for key, state in states.items() if "remainder" in state]:
                states[key] = {**states[key], "remainder": states[key]["remainder"].int()}
        assert_holds(released.plain(found), recorded(release, name)[moment])


def test_released_distributed_checkpoints_resume_on_two_ranks(tmp_path):
    pool = Pool(2, lambda: tmp_path)
    try:
        for release, name in SHARDED:
            pool.run(resume, ranks=2, release=release, name=name)
    finally:
        pool.close()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("release", "name"), [each for each in SHARDED if "eight-bit" not in each[1]])
def test_a_released_distributed_checkpoint_resumes_in_one_process(release, name):
    """Not on the same bits with 8-bit moments, whose blocks follow the shards."""
    resume(0, release, name)


def bits_of(name):
    first, second = (recorded(release, "steps") for release in released.RELEASES)
    return first.get(name, second[name])


@pytest.mark.parametrize("name", [name for name in released.ON_EVERY_BACK_END if not is_noisy(name)])
def test_every_back_end_gives_the_released_bits(device, name):
    assert released.trained(name, device) == bits_of(name)


@pytest.mark.parametrize("name", [name for name in released.ON_THE_CPU | released.SINCE_4F14ED8 if not is_noisy(name)])
def test_the_cpu_gives_the_released_bits(name):
    assert released.trained(name) == bits_of(name)


@each_release
def test_released_calls_keep_their_meaning(release):
    """Parameters keep their names, defaults and places. A new one must be optional, and come after them."""
    today = released.signatures()
    for name, old in recorded(release, "signatures").items():
        assert name in today
        if old is None:
            # MasterOptimizer's methods were properties that gave the bound methods of an `Optimizer` within it.
            assert today[name] == (today[name.removeprefix("Master")] if name.startswith("Master") else None), name
            continue
        new = today[name]
        by_place = [parameter for parameter in old if parameter[1] not in ("KEYWORD_ONLY", "VAR_KEYWORD")]
        assert new[: len(by_place)] == by_place, name
        assert [parameter for parameter in old if parameter not in new] == [], name
        added = [parameter for parameter in new if parameter not in old]
        assert [key for key, kind, default in added if default == "required" and "VAR" not in kind] == [], name


@each_release
def test_released_command_lines_keep_their_meaning(release):
    """A flag may gain choices or become optional. Where its default was all of them, it still is."""
    today = released.flags()
    for command, arguments in recorded(release, "flags").items():
        for flag, old in arguments.items():
            assert flag in today[command], command
            new = today[command][flag]
            assert (new["choices"] is None) or set(old["choices"] or [None]) <= set(new["choices"]), (command, flag)
            was_all = old["choices"] and old["default"] == old["choices"]
            default = (was_all and new["choices"]) or old["default"]
            relaxed = {"required": old["required"] and new["required"]}
            assert new == {**old, **relaxed, "choices": new["choices"], "default": default}, (command, flag)
        assert [flag for flag, new in today[command].items() if new["required"] and flag not in arguments] == []
