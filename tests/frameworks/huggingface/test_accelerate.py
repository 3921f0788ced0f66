"""Accelerate's recipes of docs/huggingface.md, run as printed there."""

import socket

import pytest
import torch
from torch.utils.data import DataLoader

import mpt
from tests.frameworks.huggingface.common import (
    ACCELERATE,
    DATASET,
    LOOP,
    ROWS,
    STEPS,
    Witness,
    accelerate,
    each_precision,
    each_swappable_precision,
    forget_accelerate,
    run,
    spoil,
    tiny_model,
)
from tests.helpers import BF16, FP16, FP32, assert_same_bits, host_logic, snapshot

pytestmark = host_logic


def prepared(dtype, autocast, rows=DATASET, seed=0, dropout=0.0):
    forget_accelerate()
    loader = DataLoader(rows, batch_size=2, generator=torch.Generator())  # leaves dropout's generator alone
    job = run(ACCELERATE, model=tiny_model(dtype, seed, dropout), loader=loader, mixed_precision=autocast)
    job.logs = []
    job.accelerator.log = job.logs.append
    return job


@each_precision
def test_the_accelerate_recipe_clips_in_the_step_and_logs_norm_and_skip(dtype, autocast):
    job = prepared(dtype, autocast)
    job.fused.max_grad_norm = 0.25
    witness = Witness(job.fused, job.accelerator)
    spoil(job.model, 4)
    run(LOOP, **vars(job))
    witness.check(job.logs, 0.25)


@each_precision
def test_a_resumed_accelerate_run_ends_on_the_same_bits(tmp_path, dtype, autocast):
    def train(rows, seed=0):
        job = prepared(dtype, autocast, rows, seed, dropout=0.1)
        if seed:
            job.accelerator.load_state(tmp_path)
        else:
            spoil(job.model, 2)
        run(LOOP, **vars(job))
        return job

    unbroken = train(DATASET)
    train(DATASET[:12]).accelerator.save_state(tmp_path)
    resumed = train(DATASET[12:], seed=1)
    assert_same_bits(snapshot(resumed.fused), snapshot(unbroken.fused))
    if autocast == "fp16":
        assert resumed.accelerator.scaler.state_dict() == unbroken.accelerator.scaler.state_dict()


@each_swappable_precision
def test_the_plain_swap_in_accelerate_follows_torch(dtype, autocast):
    def train(kind, dtype, autocast):
        forget_accelerate()
        accelerator, model = accelerate.Accelerator(mixed_precision=autocast), tiny_model(dtype)
        model, optimizer = accelerator.prepare(model, kind(model.parameters(), lr=2e-3))
        if accelerator.scaler:
            spoil(model, 2)
        losses, skips = [], []
        for rows in ROWS.to(accelerator.device).split(4):
            loss = model(rows, labels=rows).loss
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            skips.append(optimizer.step_was_skipped)
        return losses, skips

    losses, skips = train(mpt.AdamW, dtype, autocast)
    assert losses == pytest.approx(train(torch.optim.AdamW, FP32, autocast)[0], rel=1e-3)
    assert skips == [step == 2 and autocast == "fp16" for step in range(STEPS)]


def test_accelerates_own_clip_refuses_fp16_weights():
    job = prepared(FP16, "fp16")
    job.accelerator.backward(job.model(**next(iter(job.loader))).loss)
    with pytest.raises(ValueError, match="max_grad_norm"):
        job.accelerator.clip_grad_norm_(job.model.parameters(), 1.0)


def test_prepare_keeps_the_masters(device):
    model = tiny_model(FP32).to(device)
    fused = mpt.AdamW(model.parameters())
    mpt.cast_model(model, BF16, optimizer=fused)
    before = snapshot(fused)
    accelerate.Accelerator().prepare(model, fused)
    assert_same_bits(snapshot(fused), before)


@pytest.fixture
def fsdp2(monkeypatch):
    """An accelerator that shards over one rank. Accelerate would choose FSDP2 only with several GPUs."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # loopback
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    accelerator = accelerate.Accelerator()
    accelerator.state.distributed_type = accelerate.DistributedType.FSDP
    accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    yield accelerator
    torch.distributed.destroy_process_group()


@pytest.mark.backends("cpu")
def test_the_step_follows_the_shards_that_accelerate_swaps_in(fsdp2):
    plain, sharded = tiny_model(BF16).eval(), tiny_model(BF16).eval()
    expected, fused = (mpt.AdamW(model.parameters(), max_grad_norm=0.25) for model in (plain, sharded))
    for model, optimizer in ((plain, expected), fsdp2.prepare(sharded, fused)):
        model(ROWS, labels=ROWS).loss.backward()
        optimizer.step()
    for shard, p in zip(sharded.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(fused.master_weights(shard).full_tensor(), expected.master_weights(p))


@pytest.mark.backends("cpu")
def test_masters_that_the_swap_would_lose_are_an_error(fsdp2):
    model = tiny_model(FP32)
    fused = mpt.AdamW(model.parameters())
    model, optimizer = fsdp2.prepare(mpt.cast_model(model, BF16, optimizer=fused), fused)
    model(ROWS, labels=ROWS).loss.backward()
    with pytest.raises(RuntimeError, match="shard first"):
        optimizer.step()
