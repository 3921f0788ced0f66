"""The ways from a run to a second one that is to go on in its place. Each takes the run and an empty directory."""

import copy
import pickle

import torch

from tests.helpers import through_a_file


def model_first(run, _):
    return run.another().load(through_a_file(run.checkpoint()))


def optimizer_first(run, _):
    return run.another().load(dict(reversed(through_a_file(run.checkpoint()).items())))


def into_a_used_run(run, _):
    return run.another().train(7).load(through_a_file(run.checkpoint()))


def pickled(run, _):
    return pickle.loads(pickle.dumps(run))


def deep_copied(run, _):
    return copy.deepcopy(run)


# torch.distributed.checkpoint, whose import takes a second that collection should not


def get_state(run, **options):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    model, opt = get_state_dict(run.model, run.opt, options=StateDictOptions(**options))
    return {"model": model, "opt": opt, **({"scaler": run.scaler.state_dict()} if run.scaler else {})}


def set_state(run, state, **options):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_state_dict

    parts = {"model_state_dict": state["model"], "optim_state_dict": state["opt"]}
    set_state_dict(run.model, run.opt, **parts, options=StateDictOptions(**options))
    if run.scaler:
        run.scaler.load_state_dict(state["scaler"])
    return run


def distributed_checkpoint(run, directory, into=None, **load_options):
    import torch.distributed.checkpoint as dcp

    alone = not torch.distributed.is_initialized()
    dcp.save(get_state(run), checkpoint_id=directory, no_dist=alone)
    state = get_state(resumed := into or run.another())
    dcp.load(state, checkpoint_id=directory, no_dist=alone, **load_options)
    return set_state(resumed, state)


def flattened(run, _):
    saved = through_a_file(get_state(run, flatten_optimizer_state_dict=True))
    return set_state(run.another(), saved, flatten_optimizer_state_dict=True)


def live_keys_only(run, _):
    """As torchtitan does, it takes from the checkpoint only what `opt.state[p]` lists."""
    saved, resumed = through_a_file(get_state(run)), run.another()
    get_state(resumed)  # which makes the state, by a step with a learning rate of 0
    for name, p in resumed.model.named_parameters():
        entry = saved["opt"]["state"][name]
        saved["opt"]["state"][name] = {key: entry[key] for key in resumed.opt.state[p] if key in entry}
    return set_state(resumed, saved)


DISTRIBUTED = (distributed_checkpoint, flattened, live_keys_only)
ROUTES = (model_first, optimizer_first, into_a_used_run, pickled, deep_copied, *DISTRIBUTED)


def applies(route, row):
    """A context has one checkpoint for everything, and no module for torch's functions to take."""
    return row.entry != "Context" or route not in (optimizer_first, *DISTRIBUTED)
