"""Records a release in its folder: `python make.py COMMIT TREE`, where TREE is a checkout of that commit.

Run it once for each release, and never again: the files stand for what users have stored.
"""

import importlib
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

RELEASE, TREE = sys.argv[1], Path(sys.argv[2]).resolve()
FOLDER = Path(__file__).resolve().parent / f"release-{RELEASE}"

# The release's mpt, and today's tests.
sys.path.insert(0, str(TREE))
assert Path(importlib.import_module("mpt").__file__).is_relative_to(TREE)
sys.path[0] = str(FOLDER.parents[2])
released = importlib.import_module("tests.released")


def record(name, entries):
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def save_objects():
    entries = {}
    for name, make in released.OBJECTS[RELEASE].items():
        thing = make()
        (FOLDER / f"{name}.pkl").write_bytes(pickle.dumps(thing, protocol=4))
        torch.save(thing, FOLDER / f"{name}.pt")
        entries[name] = released.facts(thing)
        entries[f"{name}, continued"] = released.continued(thing)
    record("objects", entries)


def save_checkpoints():
    saved = {}
    for name, make in (released.TRAINED | released.WIDENED).items():
        thing = make(released.OVERFLOWS)
        weights = released.parameters_of(thing) if isinstance(thing, torch.optim.Optimizer) else []
        saved[name] = {"weights": [p.detach() for p in weights], "state_dict": thing.state_dict()}
        if name in released.WIDENED:
            (reader := make([])).param_groups[0]["state_dtype"] = torch.float32
            reader.load_state_dict(thing.state_dict())
            saved[name]["decoded"] = reader.state_dict()["state"][0]
    torch.save(saved, FOLDER / "checkpoints.pt")


def save_codes():
    saved = {}
    for name, make in released.CODED.items():
        (opt := make(state_dtype=torch.int8)).step()
        (reader := make()).load_state_dict(opt.state_dict())
        saved[name] = {"state_dict": opt.state_dict(), "decoded": dict(reader.state_dict()["state"][0])}
    torch.save(saved, FOLDER / "codes.pt")


def save_shards(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.chdir(FOLDER)  # The checkpoint holds its own path.
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    for name, make in released.SHARDED[RELEASE].items():
        model, opt = released.sharded(make, init_device_mesh("cpu", (2,)))
        released.step_sharded(opt, [1, 2])
        opt.param_groups[0]["lr"] *= 2
        dcp.save(released.checkpoint_of(model, opt), checkpoint_id=name)
        entries = {"saved": released.plain(released.checkpoint_of(model, opt))}
        released.step_sharded(opt, [3, 4])
        entries["continued"] = released.plain(released.checkpoint_of(model, opt))
        if rank == 0:
            record(name, entries)
    dist.destroy_process_group()


if __name__ == "__main__":
    FOLDER.mkdir()
    record("signatures", released.signatures())
    record("flags", released.flags())
    save_objects()
    save_checkpoints()
    save_codes()
    record("steps", {name: released.trained(name) for name in released.STEPS})
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(save_shards, (Path(scratch, "rendezvous").as_uri(),), nprocs=2)
