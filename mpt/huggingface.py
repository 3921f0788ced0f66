"""The fused step in the Hugging Face Trainer. transformers is imported only when a subclass is defined."""

import copy
import inspect
import re
import warnings
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from mpt.optim import declaration, text
from mpt.optim.base import FusedOptimizer
from mpt.optim.optimizer import Optimizer
from mpt.optim.rules.adafactor import Adafactor
from mpt.optim.rules.adam import AdamW
from mpt.optim.rules.lion import Lion
from mpt.optim.rules.rmsprop import RMSprop
from mpt.optim.rules.schedule_free import AdamWScheduleFree
from mpt.optim.rules.sgd import SGD
from mpt.optim.state.checkpoint import FORMAT_KEY
from mpt.scaler import LossScaler

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

# Private, but the Trainer has no setting that turns its own norm off: it computes one even with max_grad_norm=0.
_HOOKS = ("_clip_grad_norm", "_get_grad_norm")

_DEFAULT_OPTIM = ("adamw_torch", "adamw_torch_fused")
# By `args.optim`, without "paged_". A name that ends in "8bit" gets 8-bit state.
_COUNTERPARTS: dict[str, type[Optimizer]] = {
    **dict.fromkeys((*_DEFAULT_OPTIM, "adamw_32bit", "adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit"), AdamW),
    **dict.fromkeys(("lion_32bit", "lion_8bit"), Lion),
    **dict.fromkeys(("rmsprop", "rmsprop_bnb", "rmsprop_bnb_32bit", "rmsprop_bnb_8bit"), RMSprop),
    "sgd": SGD,
    "adafactor": Adafactor,
    "schedule_free_adamw": AdamWScheduleFree,
}
# For each optimizer, the `max_grad_norm` that its user gave it, and the one that a Trainer last put in its place.
_CLIPS = weakref.WeakKeyDictionary[FusedOptimizer, tuple[float | None, float | None]]()


class TrainerMixin(_Base):
    """Moves the Trainer's unscaling, clip and norm into mpt's step; see docs/huggingface.md.

        class FusedTrainer(mpt.TrainerMixin, transformers.Trainer): ...

    The optimizer is mpt's counterpart of `args.optim`, unless the Trainer is given another of mpt's.
    """

    optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None
    _resumed_from: Path | None = None  # while `train` runs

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
        if self.optimizer is not None:
            _warn_if_optim_is_set(self.args, "optimizers")
            if self.args.optim_args:
                _warn("args.optim_args", "the optimizer in `optimizers` is built already; pass them to its constructor")

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.accelerator.scaler is not None:  # fp16
            self.accelerator.scaler = LossScaler()

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, dict[str, Any]]:
        kind, options = _counterpart(args)
        return kind, options | _options_from(args, kind, {})

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self.optimizer is not None:
            return super().create_optimizer(*args, **kwargs)
        if (given := self.optimizer_cls_and_kwargs) is not None:
            _warn_if_optim_is_set(self.args, "optimizer_cls_and_kwargs")
        model = args[0] if args else kwargs.get("model")
        kind, options = given or self.get_optimizer_cls_and_kwargs(
            self._args_for_checkpoint(), self.model if model is None else model
        )
        if given or self.get_optimizer_cls_and_kwargs is not TrainerMixin.get_optimizer_cls_and_kwargs:
            options = _options_from(self.args, kind, options) | options
        self.optimizer_cls_and_kwargs = kind, options
        try:
            optimizer = super().create_optimizer(*args, **kwargs)
        finally:
            self.optimizer_cls_and_kwargs = given
        if "weight_decay" in options and options["weight_decay"] != optimizer.param_groups[0].get("weight_decay"):
            _warn("the option weight_decay", "the Trainer gives each group its own; set args.weight_decay")
        if self.args.weight_decay and "weight_decay" not in optimizer.defaults:
            _warn("args.weight_decay", f"{type(optimizer).__name__} has no such hyperparameter; declare it, or set 0")
        return optimizer

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        from transformers.trainer_utils import get_last_checkpoint

        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._resumed_from = Path(folder) if folder else None
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._resumed_from = None

    def _args_for_checkpoint(self) -> Any:
        """Earlier releases trained AdamW with fp32 state whatever `args.optim` said, and such a run goes on so."""
        name = _optim_name(self.args)
        is_8_bit = name.endswith("8bit") and "state_dtype" not in _optim_args(self.args)
        kind = _COUNTERPARTS.get(name.removeprefix("paged_"))
        is_other = kind is not None and (kind is not AdamW or is_8_bit)
        if not (is_other and self._resumed_from and _holds_fp32_adamw(self._resumed_from)):
            return self.args
        _warn(
            f"args.optim={name!r}",
            "the checkpoint is of mpt.AdamW with fp32 state, which earlier releases of mpt always trained, so the run "
            "goes on as AdamW; set optim='adamw_torch' to say so, or start a new run from its weights",
        )
        args = copy.copy(self.args)
        args.optim = type(args.optim)("adamw_torch")
        return args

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
        """The step clips, by the smaller limit. The Trainer calls this only if `args.max_grad_norm` is positive."""
        fused = self._fused_optimizer()
        users_limit, written = _CLIPS.get(fused, (None, None))
        if fused.max_grad_norm != written:
            users_limit = fused.max_grad_norm
        fused.max_grad_norm = min(self.args.max_grad_norm, users_limit or self.args.max_grad_norm)
        _CLIPS[fused] = users_limit, fused.max_grad_norm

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


def _warn(setting: str, reason: str) -> None:
    warnings.warn(f"mpt.TrainerMixin ignores {setting}: {reason}", stacklevel=2)


def _optim_name(args: Any) -> str:
    return getattr(args.optim, "value", args.optim)


def _warn_if_optim_is_set(args: Any, argument: str) -> None:
    if (name := _optim_name(args)) not in _DEFAULT_OPTIM:
        _warn(f"args.optim={name!r}", f"`{argument}` chooses the optimizer; leave one of them out")


def _counterpart(args: Any) -> tuple[type[Optimizer], dict[str, Any]]:
    """mpt's class for `args.optim`, and the options that make it what the Trainer would build."""
    name = _optim_name(args)
    if (kind := _COUNTERPARTS.get(name.removeprefix("paged_"))) is None:
        _warn(f"args.optim={name!r}", f"mpt has no counterpart, and uses mpt.AdamW; it has {', '.join(_COUNTERPARTS)}")
        return AdamW, {}
    if name.startswith("paged_"):
        _warn(f"the paging of args.optim={name!r}", "the state stays on the parameters' device")
    options: dict[str, Any] = {"state_dtype": torch.int8} if name.endswith("8bit") else {}
    if kind is Lion:
        options["betas"] = args.adam_beta1, args.adam_beta2
    elif kind is Adafactor:
        options |= {"scale_parameter": False, "eps": (1e-30, 1e-3)}
    elif kind is AdamWScheduleFree:
        options["warmup_steps"] = args.warmup_steps
    return kind, options


def _optim_args(args: Any) -> dict[str, Any]:
    """From "state_dtype=int8,betas=(0.9,0.95)"."""
    options = {}
    for item in re.split(r",(?![^(\[]*[)\]])", args.optim_args or ""):  # at commas outside brackets
        key, _, value = (part.strip() for part in item.partition("="))
        if item.strip() and not (key.isidentifier() and value):
            raise ValueError(f"Invalid optim_args: {item!r} is not key=value; write 'master=none,betas=(0.9,0.95)'")
        if key:
            options[key] = value if key == "master" else text.parse(value)  # where "none" is a mode
    return options


def _keywords(kind: Any) -> set[str]:
    """The names of the options that an optimizer's class takes. Those of a factory are unknown."""
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        return set()
    parameters = inspect.signature(kind).parameters.values()
    names = {each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    # A signature may be inherited, or end in `**options`. Either way it lacks what the class declares.
    if hasattr(kind.__init__, "__signature__") or any(each.kind == each.VAR_KEYWORD for each in parameters):
        names |= {"max_grad_norm", "skip_nonfinite", "skip_grad_norm"}
        names |= declaration.keywords(kind).keys() if issubclass(kind, Optimizer) else {"lr"}
    return names - {"params"}


def _options_from(args: Any, kind: Any, given: dict[str, Any]) -> dict[str, Any]:
    """What `args` says for such an optimizer, beyond the options `given`. What it cannot take gets a warning."""
    from transformers import TrainingArguments

    takes, name = _keywords(kind), getattr(kind, "__name__", "the optimizer")
    options = {"lr": args.learning_rate} if "lr" in takes else {}
    if "lr" not in (*takes, *given) and args.learning_rate != TrainingArguments.learning_rate:
        _warn("args.learning_rate", f"{name} has no option lr; set the rate where the optimizer is built")
    # Where these are left at Adam's defaults, a relative such as Lamb keeps its own.
    adams = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    for key, setting in (("betas", "args.adam_beta1 and adam_beta2"), ("eps", "args.adam_epsilon")):
        is_set = adams[key] != AdamW.hyperparameters[key]
        if {"betas", key} <= takes and (is_set or kind is AdamW):
            options[key] = adams[key]
        elif is_set and key not in given:
            _warn(setting, f"{name} does not take Adam's {key}; set its own options instead")
    for key, value in _optim_args(args).items():
        if key not in takes:
            _warn(f"{key} in args.optim_args", f"{name} has no such option; it has {', '.join(sorted(takes))}")
        elif key in given and text.as_dtype(given[key]) != text.as_dtype(value):
            _warn(f"{key} in args.optim_args", f"the optimizer's own options set it to {given[key]!r}")
        else:
            options[key] = value
    return {key: value for key, value in options.items() if key not in given}


def _holds_fp32_adamw(folder: Path) -> bool:
    """Whether a Trainer's checkpoint is of `mpt.AdamW` with fp32 state. It reads no tensors."""
    wanted = (FORMAT_KEY, "decoupled_weight_decay", "state_dtype")
    group: dict[str, Any] = {}
    if files := [*folder.glob("optimizer.pt"), *folder.glob("optimizer.bin"), *folder.glob("optimizer_0_rank0.bin")]:
        group = torch.load(files[0], map_location="cpu", mmap=True, weights_only=True)["param_groups"][0]
    elif (sharded := folder / "optimizer_0").joinpath(".metadata").exists():  # Accelerate's, for FSDP
        import torch.distributed.checkpoint as dcp

        prefix, saved = "optimizer.param_groups.0.", dcp.FileSystemReader(sharded).read_metadata().state_dict_metadata
        if found := {prefix + key: None for key in wanted if prefix + key in saved}:
            dcp.load(found, checkpoint_id=sharded, no_dist=True)
        group = {key.removeprefix(prefix): value for key, value in found.items()}
    is_adamw = FORMAT_KEY in group and bool(group.get("decoupled_weight_decay"))
    return is_adamw and text.as_dtype(group.get("state_dtype", "fp32")) == torch.float32
