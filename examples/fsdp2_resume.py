"""Trains a small GPT in bf16 under FSDP2, and resumes from its last checkpoint, on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/fsdp2_resume.py checkpoints --steps 20
torchrun --standalone --nproc-per-node 2 examples/fsdp2_resume.py checkpoints --steps 40
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gpt import GPT, Config, Text
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import mpt

CONFIG = Config(width=64, heads=4)
BATCH_SIZE = 4  # of each rank


def build(device: torch.device) -> tuple[nn.Module, mpt.AdamW]:
    torch.manual_seed(0)  # Every rank cuts its shards from the same model.
    model = GPT(CONFIG)
    mpt.cast_model(model, torch.bfloat16)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    return model, mpt.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0)


def state_of(model: nn.Module, optimizer: mpt.AdamW, step: int) -> dict[str, Any]:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "step": step}


def resume(model: nn.Module, optimizer: mpt.AdamW, directory: Path) -> int:
    """Loads the last complete checkpoint, if there is one, and returns its step."""
    complete = sorted(directory.glob("step-*/.metadata"))  # That file is written last.
    if not complete:
        return 0
    state = state_of(model, optimizer, 0)
    dcp.load(state, checkpoint_id=complete[-1].parent)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    say(f"Resumed from {complete[-1].parent}.")
    return state["step"]


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(directory: Path, steps: int, save_every: int, device: torch.device) -> None:
    model, optimizer = build(device)
    text = Text(None, CONFIG.context)
    for step in range(resume(model, optimizer, directory) + 1, steps + 1):
        # The batch follows from the step, so there is no data loader's state to save.
        batches = text.training_batch(BATCH_SIZE * dist.get_world_size(), torch.Generator().manual_seed(step))
        loss = model(batches.split(BATCH_SIZE)[dist.get_rank()].to(device))
        loss.backward()
        optimizer.step()  # The norm, the clip and the skip span all shards.
        optimizer.zero_grad()
        if step % save_every == 0 or step == steps:
            dcp.save(state_of(model, optimizer, step), checkpoint_id=directory / f"step-{step:08}")
            say(f"step {step}: loss {loss.item():.4f} on rank 0, gradient norm {optimizer.grad_norm:.4f}; saved")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="where checkpoints are saved and looked for")
    parser.add_argument("--steps", type=int, default=40, help="the step to stop after (default: 40)")
    parser.add_argument("--save-every", type=int, default=10, help="steps between checkpoints (default: 10)")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.save_every) < 1:
        parser.error("--steps and --save-every must be at least 1")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun --standalone --nproc-per-node 2")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(arguments.directory, arguments.steps, arguments.save_every, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
