import pytest
import torch


@pytest.fixture(autouse=True)
def accelerate_as_on_a_gpu(monkeypatch, device):
    """Accelerate leaves fp16 off on a CPU. This does the two things that its constructor does on a GPU."""
    from tests.frameworks.huggingface.common import accelerate, forget_accelerate

    construct = accelerate.Accelerator.__init__

    def construct_with_scaler(self, *args, **kwargs):
        construct(self, *args, **{**kwargs, "cpu": device.type == "cpu"})
        if self.mixed_precision == "fp16" and self.device.type == "cpu":
            self.native_amp, self.scaler = True, torch.amp.GradScaler("cpu")

    monkeypatch.setattr(accelerate.Accelerator, "__init__", construct_with_scaler)
    yield
    forget_accelerate()


@pytest.fixture(autouse=True)
def one_gpu_at_most(monkeypatch, device):
    """On several, the Trainer would use `DataParallel` and multiply the batch size."""
    monkeypatch.setattr("transformers.TrainingArguments.n_gpu", int(device.type == "cuda"))
