"""All that we know of particular classes. The table goes by name, so that it imports nothing.

A hold is meant to silence noise and statistics. In most of these classes eval mode does more.
"""

import weakref
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._model._tree import Tree, own_buffers, present
from .._torch._compiler import constant_when_compiled
from . import _repairs

#: Two values for `Known.spared`. No class matches the first, so the module is always spared. Every
#: class matches the second, so the module is held only together with its host.
ALWAYS, WITHOUT_HOST = "-", "*"


class Known(NamedTuple):
    #: If set, a hold leaves the module's own mode alone, unless its *host* is held too. The host is
    #: the nearest ancestor whose class matches this glob. The module's children are held anyway.
    spared: str = ""
    #: A forward pre-hook for while it is held, in a model that would otherwise train.
    hook: Callable[..., Any] | None = None
    #: Whether the hook is there in a model in eval mode too.
    hook_in_eval: bool = False
    #: Its methods that write `requires_grad`.
    flag_setters: tuple[str, ...] = ()
    #: Whether it seems to compute a loss in training mode only.
    may_drop_loss: bool = False
    #: Whether, while wholly held, it runs its layers on a path on which none of them can train.
    has_inference_path: bool = False
    #: Whether it can take no forward hook, or would lose a fast path to one and give other outputs.
    takes_no_hooks: bool = False
    #: Whether cuDNN wants its weights in one buffer of its own.
    has_cudnn_weights: bool = False

    def hook_for(self, mode: bool | None) -> Callable[..., Any] | None:
        """`mode` is the one that the module returns to, or None if it is not held."""
        return self.hook if mode or (mode is not None and self.hook_in_eval) else None


ORDINARY = Known()
_ADAPTER = Known(flag_setters=("set_adapter", "enable_adapters"))
_DETR_PARTS = (
    *("RTDetrModel", "RTDetrV2Model", "LwDetrModel", "LwDetrAttention"),
    *("DFineModel", "DFineDecoder", "Deimv2Model", "Deimv2Decoder"),
    *("RfDetrModel", "RfDetrAttention"),
)

#: By package and class. A subclass goes by the nearest of its bases.
_TABLE = {
    # In eval mode these two take an inference path, after which later layers cannot train.
    ("torch", "TransformerEncoder"): Known(has_inference_path=True),
    ("torch", "TransformerEncoderLayer"): Known(spared=WITHOUT_HOST, takes_no_hooks=True),
    ("torch", "ScriptModule"): Known(takes_no_hooks=True),
    ("torch", "MultiheadAttention"): Known(hook=_repairs.keep_attention_finite),
    ("torch", "RNNBase"): Known(
        hook=_repairs.let_cudnn_run_backward, hook_in_eval=True, has_cudnn_weights=True
    ),
    # These return losses in training mode and detections in eval mode, as their detector does.
    ("torchvision", "RegionProposalNetwork"): Known(spared=WITHOUT_HOST),
    ("torchvision", "RoIHeads"): Known(spared=WITHOUT_HOST),
    ("torchvision", "GeneralizedRCNNTransform"): Known(spared=WITHOUT_HOST),
    # A wholly frozen detector is meant to predict.
    ("torchvision", "GeneralizedRCNN"): ORDINARY,
    ("torchvision", "RetinaNet"): ORDINARY,
    ("torchvision", "FCOS"): ORDINARY,
    ("torchvision", "SSD"): ORDINARY,
    ("transformers", "GradientCheckpointingLayer"): Known(hook=_repairs.keep_checkpointing),
    ("transformers", "PreTrainedModel"): Known(hook=_repairs.keep_cache_off),
    # In training mode these add queries and losses, which their detector then expects.
    **{("transformers", name): Known(spared="*ForObjectDetection") for name in _DETR_PARTS},
    ("transformers", "RwkvModel"): Known(spared=ALWAYS),  # in eval mode it rescales its weights
    ("transformers", "ReformerLayer"): Known(spared=ALWAYS),  # ... it refuses a backward pass
    ("transformers", "xLSTMModel"): Known(spared=ALWAYS),  # ... it detaches long sequences
    ("transformers", "xLSTMForCausalLM"): Known(spared=ALWAYS),
    # On some CPUs, it repacks its weight in eval mode for a kernel that has no backward pass.
    ("bitsandbytes", "Linear4bit"): Known(spared=ALWAYS),
    ("peft", "BaseTunerLayer"): _ADAPTER,
    ("peft", "AuxiliaryTrainingWrapper"): _ADAPTER,
    # Its `eval()` adds the adapter into the weight, which a checkpoint would then have twice.
    ("loralib", "LoRALayer"): Known(spared=ALWAYS),
}


#: The attributes in which Hugging Face's layers and torch's `checkpoint_wrapper` keep the function
#: that checkpoints them.
LAYERS_CHECKPOINT, WRAPPERS_CHECKPOINT = "_gradient_checkpointing_func", "checkpoint_fn"
#: The cause of the warning that a hold may change what a module computes.
DOUBTFUL_HOLD = "doubtful hold"


def _look_up(cls: type[nn.Module]) -> Known:
    rows = (_TABLE.get((base.__module__.partition(".")[0], base.__name__)) for base in cls.__mro__)
    row = next(filter(None, rows), None)
    if row and (row.spared or row.flag_setters or row is ORDINARY):
        return row  # such a row settles what a hold does, for subclasses too
    return (row or ORDINARY)._replace(may_drop_loss=_names_loss(cls))


_known: weakref.WeakKeyDictionary[type[nn.Module], Known] = weakref.WeakKeyDictionary()


def known(cls: type[nn.Module]) -> Known:
    return _known.get(cls) or _known.setdefault(cls, _look_up(cls))


@constant_when_compiled
def when_spared(cls: type[nn.Module]) -> str:
    return known(cls).spared


def _names_loss(cls: type[nn.Module]) -> bool:
    names = _repairs.identifiers(getattr(cls, "forward", None))
    return "training" in names and any("loss" in name.lower() for name in names)


def host_of(tree: Tree, module: nn.Module, kind: str = WITHOUT_HOST) -> nn.Module | None:
    """The nearest ancestor whose class matches a glob, looking through lists and dicts."""
    host = tree.parent(module)
    while host is not None and not _is_host(type(host), kind):
        host = tree.parent(host)
    return host


@constant_when_compiled
def _is_host(cls: type[nn.Module], kind: str) -> bool:
    if cls in (nn.ModuleList, nn.ModuleDict):
        return False
    return kind == WITHOUT_HOST or any(fnmatchcase(base.__name__, kind) for base in cls.__mro__)


def without_spared(
    tree: Tree,
    held: set[nn.Module],
    spared: dict[nn.Module, str],
    was_held: Callable[[nn.Module], bool],
) -> set[nn.Module]:
    """Leave out what the table spares. A module whose host is above the tree stays as it was."""
    free = []
    for module, when in spared.items():
        host = host_of(tree, module, when)
        if not (was_held(module) if host is None else host in held):
            free.append(module)
    kept = set(held)
    for module in free:
        kept.discard(module)
    return kept


def statistics_of(module: nn.Module) -> dict[str, Tensor]:
    """The running statistics of BatchNorm, and of the layers that name theirs as it does."""
    return {k: b for k, b in present(own_buffers(module)).items() if k.startswith("running_")}


def future_ties(tree: Tree) -> list[set[Tensor]]:
    """The parameters that Hugging Face's `from_pretrained` will tie once it has built the model."""
    ties: dict[Tensor, set[Tensor]] = {}
    for module in tree.modules if tree.slots and tree.slots[-1][2].is_meta else ():
        if declared := vars(module).get("all_tied_weights_keys"):
            params = dict(module.named_parameters(remove_duplicate=False))
            for target, source in declared.items():
                if target in params and source in params:
                    ties.setdefault(params[source], {params[source]}).add(params[target])
    return list(ties.values())
