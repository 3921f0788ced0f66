"""Makes torch describe the audited GPU, and lets tensors claim to be on it. It needs a process of its own."""

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch._dynamo  # It lists torch's functions as it is imported, so that must come before they are replaced.

from mpt.audit.occupancy import MULTIPROCESSORS
from mpt.audit.operators import Operators
from mpt.audit.work import ON_GPU, Recorder, has

DEVICE = torch.device("cuda", 0)


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    gibibytes: int
    cache_mebibytes: int


CARDS = {
    "sm_80": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 80, 40),
    "sm_90": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 80, 50),
    "sm_100": Card("NVIDIA B200", (10, 0), 148, 180, 126),
    "sm_120": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 32, 96),
    "gfx942": Card("AMD Instinct MI300X", (9, 4), 304, 192, 4),
}


def properties(target: str) -> SimpleNamespace:
    """As `torch.cuda.get_device_properties` gives them."""
    card, unit, lanes = CARDS[target], MULTIPROCESSORS[target], 32 if target.startswith("sm_") else 64
    return SimpleNamespace(
        name=card.name,
        gcnArchName=card.name if lanes == 32 else target,
        major=card.capability[0],
        minor=card.capability[1],
        multi_processor_count=card.multiprocessors,
        total_memory=card.gibibytes << 30,
        L2_cache_size=card.cache_mebibytes << 20,
        warp_size=lanes,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=unit.warps * lanes,
        regs_per_multiprocessor=4 * 512 * lanes,
        shared_memory_per_block=48 << 10 if lanes == 32 else unit.shared_bytes,
        shared_memory_per_block_optin=unit.shared_bytes - unit.shared_reserved,
        shared_memory_per_multiprocessor=unit.shared_bytes,
        is_integrated=False,
    )


def returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _replace(owner: Any, **members: Any) -> None:
    for name, member in members.items():
        setattr(owner, name, member)


def stand_in(target: str, recorder: Recorder) -> Operators:
    """Patches torch for the rest of the process. Tensors can be on the GPU only within the mode that it returns."""
    operators = Operators(recorder)
    _describe(target, recorder)
    _place_tensors(operators, recorder)
    _extend_autocast()
    torch.compile = functools.partial(_left_uncompiled, recorder)  # type: ignore[assignment]
    torch.testing.assert_close = returning(None)  # There is nothing to compare, and its operators are not the user's.
    # As torch does for its fake tensors: these let `torch.tensor(..., device="cuda")` reach the mode.
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    return operators


def _describe(target: str, recorder: Recorder) -> None:
    described, nothing = properties(target), returning(None)
    is_amd = not target.startswith("sm_")
    _replace(torch.version, cuda=None if is_amd else torch.version.cuda or "12.8", hip="7.0.0" if is_amd else None)

    def synchronize(*args: Any, **kwargs: Any) -> None:
        recorder.wait("synchronize")

    class Queue(contextlib.nullcontext):  # type: ignore[type-arg]
        """A stream or an event."""

        device, device_index, cuda_stream = DEVICE, 0, 0
        __init__ = wait = wait_event = wait_stream = record = nothing
        query, is_capturing, elapsed_time = returning(True), returning(False), returning(1.0)

        def __enter__(self) -> Any:
            return self

        def record_event(self, event: Any = None) -> Any:
            return event or self

    Queue.synchronize = synchronize  # type: ignore[attr-defined]

    class Generator(torch.Generator):
        def __new__(cls, device: Any = "cpu") -> Any:
            return super().__new__(cls)

    block = returning(contextlib.nullcontext())
    for module in (torch.cuda, torch.accelerator):
        _replace(module, is_available=returning(True), device_count=returning(1), synchronize=synchronize)
        _replace(module, current_stream=returning(Queue()), set_stream=nothing, reset_peak_memory_stats=nothing)
    _replace(torch.accelerator, current_accelerator=returning(torch.device("cuda")), current_device_index=returning(0))
    _replace(torch.accelerator, set_device_index=nothing, device_index=block)
    _replace(torch.cuda, get_device_properties=returning(described), is_bf16_supported=returning(True))
    _replace(torch.cuda, mem_get_info=returning((described.total_memory,) * 2), _lazy_init=nothing, set_device=nothing)
    _replace(torch.cuda, current_device=returning(0), _exchange_device=returning(0), _maybe_exchange_device=nothing)
    _replace(torch.cuda, Stream=Queue, Event=Queue, default_stream=returning(Queue()), stream=block)
    _replace(torch.cuda, get_rng_state=lambda *_, **__: torch.get_rng_state(), set_rng_state=nothing)
    _replace(torch.cuda, is_current_stream_capturing=returning(False))
    _replace(torch, Generator=Generator)


def _place_tensors(operators: Operators, recorder: Recorder) -> None:
    real = torch._C.TensorBase

    def to(tensor: torch.Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> torch.Tensor:
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        device = args[0].device if args and isinstance(args[0], torch.Tensor) else device or tensor.device
        is_to_gpu, layout = device.type == "cuda", layout or torch.preserve_format
        crosses = is_to_gpu != tensor.is_cuda
        with operators.copying_to(is_to_gpu) if crosses else contextlib.nullcontext():
            moved = real.to(
                tensor, "cpu" if is_to_gpu else device, dtype, non_blocking, copy or crosses, memory_format=layout
            )
        if crosses and moved.grad_fn:  # Autograd sees no change of device, so it would not move the gradient back.
            moved.grad_fn.register_hook(lambda grads, _: (to(grads[0], "cpu" if is_to_gpu else DEVICE),))
        return moved

    def new_tensor(tensor: torch.Tensor, data: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        return real.new_tensor(tensor, data, device=tensor.device if device is None else device, **kwargs)

    def reading(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        """Records a method that reads values on the host without going through torch's dispatcher."""

        def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            recorder.wait(name, tensor.is_cuda, () if name == "print" else [tensor])
            was_paused, recorder.is_paused = recorder.is_paused, True  # One of these methods may call another.
            try:
                return method(tensor, *args, **kwargs)
            finally:
                recorder.is_paused = was_paused

        return read

    _replace(
        torch.Tensor,
        is_cuda=property(lambda tensor: has(tensor, ON_GPU)),
        is_cpu=property(lambda tensor: tensor.device.type == "cpu"),
        device=property(lambda tensor: DEVICE if tensor.is_cuda else real.device.__get__(tensor)),  # type: ignore[attr-defined]
        get_device=lambda tensor: 0 if tensor.is_cuda else -1,
        to=to,
        cpu=lambda tensor, **kwargs: to(tensor, "cpu", **kwargs),
        cuda=lambda tensor, device=None, non_blocking=False, **kwargs: to(tensor, DEVICE, None, non_blocking, **kwargs),
        type_as=to,
        new_tensor=new_tensor,
        pin_memory=lambda tensor, device=None: tensor,
        record_stream=returning(None),
        tolist=reading("tolist", real.tolist),
        numpy=reading("numpy", real.numpy),
        __format__=reading("print", torch.Tensor.__format__),
        __repr__=reading("print", torch.Tensor.__repr__),
    )


def _extend_autocast() -> None:
    """Applies the GPU's autocast settings to the CPU too, where the operators really run."""

    def for_both(setter: Callable[..., None], *args: Any) -> None:
        setter(*args)
        if args[0] == "cuda":
            setter("cpu", *args[1:])

    for name in ("set_autocast_enabled", "set_autocast_dtype"):
        setattr(torch, name, functools.partial(for_both, getattr(torch, name)))


def _left_uncompiled(recorder: Recorder, model: Any = None, **options: Any) -> Any:
    """Replaces `torch.compile`, which would generate code for the CPU."""
    what = "calls torch.compile's function eagerly"
    if model is None:
        return functools.partial(_left_uncompiled, recorder)
    if isinstance(model, torch.nn.Module):
        recorder.blind_spot(what)
        return model

    @functools.wraps(model)
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        recorder.blind_spot(what)
        return model(*args, **kwargs)

    return eagerly
