"""The peak of a whole training step in the leanest modes, from the allocators. `pytest -s` prints the figures."""

import sys
from pathlib import Path

import pytest
import torch

import mpt
from mpt.bench import memory

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from gpt import GPT, Config

pytestmark = pytest.mark.backends("cpu", "cuda")
PYTHON_BYTES_A_TENSOR = 40_000  # on the host, whatever the tensor's size; about 30,000 measured
WINDOWS = torch.arange(5).view(1, 5)


def small_gpt():
    return GPT(Config(layers=2, width=1024))


def distilgpt2():
    """Its architecture, with tied embeddings and random weights."""
    transformers = pytest.importorskip("transformers")

    class Model(transformers.GPT2LMHeadModel):
        def forward(self, windows):
            return super().forward(windows, labels=windows, use_cache=False).loss

    return Model(transformers.GPT2Config(n_layer=6)).eval()


def adamw(model):
    return mpt.AdamW(model.parameters(), master="none", state_dtype=torch.int8)


def adafactor(model):
    return mpt.Adafactor(model.parameters(), master="none")


def train_step(model, optimizer, windows):
    with optimizer.in_backward():
        model(windows).backward()


# Bytes a parameter: 2 for the weight, 2.125 for AdamW's moments, and up to the target for tables, rows and columns.
@pytest.mark.parametrize(("lean", "least", "target"), [(adamw, 4.125, 4.15), (adafactor, 2, 2.1)])
# Autograd holds both gradients of a tied weight while it makes their sum.
@pytest.mark.parametrize(
    ("make_model", "in_flight"), [(small_gpt, 1), pytest.param(distilgpt2, 3, marks=pytest.mark.slow)]
)
def test_a_step_in_backward_peaks_at_its_target_and_what_is_in_flight(
    device, make_model, in_flight, lean, least, target, monkeypatch
):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its bf16 products take scratch on some CPUs
    model, windows = make_model().to(device, torch.bfloat16), WINDOWS.to(device)
    count = sum(param.numel() for param in model.parameters())
    weights = sum(param.untyped_storage().nbytes() for param in model.parameters())
    largest = max(param.nbytes for param in model.parameters())
    train_step(model, lean(model), windows)  # Imports and compilation allocate too.

    # What autograd needs with no optimizer at all, if each gradient is dropped as soon as it is whole.
    hooks = [p.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None)) for p in model.parameters()]
    with memory.track(device) as forward:
        model(windows)
    with memory.track(device) as bare:
        model(windows).backward()
    for hook in hooks:
        hook.remove()

    before = [param.detach().clone() for param in model.parameters()]
    with memory.track(device) as training:  # The first step allocates the state, and the second has all of it.
        optimizer = lean(model)
        for _ in range(2):
            train_step(model, optimizer, windows)

    autograd, activations = bare.peak - bare.python_peak, forward.peak - forward.python_peak
    parts = {
        "peak": weights + training.peak,
        "weights, moments and tables": weights + training.peak - training.python_peak - autograd,
        "gradients in flight": autograd - activations,
        "activations": activations,
        "Python's objects": training.python_peak,
    }
    print(f"\n{count:,} parameters, bytes for each:", *(f"{k} {v / count:.4f}" for k, v in parts.items()), sep="\n  ")
    assert not any(torch.equal(old, new) for old, new in zip(before, model.parameters(), strict=True) if old.ndim == 2)
    assert least * count <= parts["weights, moments and tables"] <= target * count
    assert parts["gradients in flight"] <= 1.05 * in_flight * largest
    assert parts["Python's objects"] <= PYTHON_BYTES_A_TENSOR * len(before)
