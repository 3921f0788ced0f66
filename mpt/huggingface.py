"""The fused step in the Hugging Face Trainer. transformers is imported only when a subclass is defined."""

import warnings
from typing import TYPE_CHECKING, Any

import torch

from mpt.optim.base import FusedOptimizer
from mpt.optim.rules.adam import AdamW
from mpt.scaler import LossScaler

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

# Private, but the Trainer has no setting that turns its own norm off: it computes one even with max_grad_norm=0.
_HOOKS = ("_clip_grad_norm", "_get_grad_norm")


class TrainerMixin(_Base):
    """Moves the Trainer's unscaling, clip and norm into mpt's step; see docs/huggingface.md.

        class FusedTrainer(mpt.TrainerMixin, transformers.Trainer): ...

    The optimizer is `mpt.AdamW` with the settings in `args`, unless the Trainer is given another of mpt's.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        from transformers import Trainer

        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"mpt.TrainerMixin has no effect after the Trainer; put it first in {cls.__name__}'s bases")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        import transformers

        if not isinstance(self, transformers.Trainer):
            raise TypeError("mpt.TrainerMixin needs a Trainer: class FusedTrainer(mpt.TrainerMixin, Trainer): ...")
        if missing := [hook for hook in _HOOKS if not hasattr(transformers.Trainer, hook)]:
            raise RuntimeError(
                f"mpt.TrainerMixin needs Trainer.{missing[0]}, which transformers {transformers.__version__} does not "
                "have; it came in 5.3: pip install 'transformers>=5.3'"
            )
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.accelerator.scaler is not None:  # fp16
            self.accelerator.scaler = LossScaler()

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, dict[str, Any]]:
        if args.optim not in ("adamw_torch", "adamw_torch_fused"):
            warnings.warn(
                "mpt.TrainerMixin ignores args.optim and uses mpt.AdamW; choose another of mpt's optimizers, or its "
                "state_dtype, with the Trainer's optimizer_cls_and_kwargs",
                stacklevel=2,
            )
        return AdamW, {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """peft loads 16-bit adapters as fp32 parameters. This puts the old ones back, so the run goes on as it was."""
        trained = [(name, param, param.dtype) for name, param in self.model.named_parameters() if param.requires_grad]
        super()._load_from_checkpoint(*args, **kwargs)
        for name, param, dtype in trained:
            if (loaded := self.model.get_parameter(name)).dtype != dtype:
                param.data = loaded.data.to(dtype)
                owner, _, attribute = name.rpartition(".")
                setattr(self.model.get_submodule(owner), attribute, param)

    def _fused_optimizer(self) -> FusedOptimizer:
        optimizer = self.optimizer
        while hasattr(optimizer, "optimizer"):  # Accelerate's wrapper does not forward mpt's attributes
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, FusedOptimizer):
            raise TypeError(
                f"mpt.TrainerMixin leaves clipping to the optimizer, and {type(optimizer).__name__} is not one of "
                "mpt's; use one that is, pass an mpt.MasterOptimizer in `optimizers`, or leave the mixin out"
            )
        return optimizer

    def _clip_grad_norm(self, model: torch.nn.Module) -> None:
        """The step clips. The Trainer calls this only if `args.max_grad_norm` is positive."""
        self._fused_optimizer().max_grad_norm = self.args.max_grad_norm

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: torch.Tensor | None = None) -> None:
        """The step measures, and `log` reads the result. Any other optimizer is refused here, before its step."""
        self._fused_optimizer()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self.optimizer is not None:
            fused = self._fused_optimizer()
            logs["skipped_steps"] = fused.skipped_steps
            if (norm := fused.grad_norm) is not None:
                logs["grad_norm"] = norm.item()
        super().log(logs, *args, **kwargs)
