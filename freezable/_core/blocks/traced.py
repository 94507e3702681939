"""`as_frozen` where flags cannot change: under a compiler, and inside `functional_call`.

This block puts detached tensors in the parameters' places. `torch.compile` traces it, with the
walk, the selectors and the mode rules that it shares with the eager block.

A module is *held* while it is kept in eval mode, whatever `train()` asks for. A *claim* records
that one call has selected one module, so that it may be held. A *lasting* hold comes from a call
such as `freeze`, and not from a `with` block.
"""

from torch import nn

from ..._errors import FreezableError
from ..._torch.tree import Tree, own_parameters
from ..arguments import Target
from ..eval_mode.hold import Hold, hold_of, is_held
from ..eval_mode.own_train import defines_train
from ..eval_mode.policies import exemption_of
from ..eval_mode.policy_hooks import hook_while_traced
from ..eval_mode.rules import Claims, find_held_by_blocks, without_exempt
from ..grad_map import mapped_record
from ..record import Claim, any_with_eval

#: The open blocks with `eval=True`. Records and holds do not know of them.
_open: list["TracedBlock"] = []


class TracedBlock:
    """One block over one model. It remembers what it replaces, and `close` puts that back."""

    def __init__(self, tree: Tree, target: Target) -> None:
        self._tree = tree
        self._target = target
        chosen = set(target.params)
        self._slots = [(owner, name, param) for owner, name, param in tree.slots if param in chosen]
        self._claims: Claims = {}
        #: For each module that this block holds, its earlier mode and its earlier dicts of hooks.
        self._modes: dict[nn.Module, bool] = {}
        self._hooks: dict[nn.Module, dict[str, object]] = {}
        #: The holds of the modules that may ask the user for an `eval=`, with their earlier claims.
        self._holds: list[tuple[Hold, tuple[Claim, ...]]] = []

    def open(self) -> None:
        """Put detached tensors in the parameters' places, since a trace cannot change flags."""
        if self._target.eval:
            self._hold_modules()
        detached = {param: param.detach() for _, _, param in self._slots}
        for owner, name, param in self._slots:
            owner.training = owner.training  # or torch 2.6's strict export would miss the swap
            own_parameters(owner)[name] = detached[param]
        if any(getattr(owner, name).requires_grad for owner, name, _ in self._slots):
            raise FreezableError(
                "as_frozen() cannot detach these parameters, because their modules do not look "
                "them up afresh. Export with strict=False, or freeze() them before tracing."
            )

    def close(self) -> None:
        """Put back the parameters, hooks, claims and modes that `open` has changed."""
        for owner, name, param in self._slots:
            own_parameters(owner)[name] = param
        _open[:] = [block for block in _open if block is not self]
        for module, originals in self._hooks.items():
            for name, original in originals.items():
                setattr(module, name, original)
        for hold, claims in self._holds:
            hold.block_claims = claims
        self._set_modes(self._modes)

    def _hold_modules(self) -> None:
        """Put the modules that this block holds in eval mode, and note what to restore."""
        held = self._find_held()
        _open.append(self)
        self._modes = {module: module.training for module in self._tree.modules if module in held}
        self._set_modes(dict.fromkeys(self._modes, False))
        for module, mode in self._modes.items():
            self._hooks[module] = hook_while_traced(module, mode)
            # A module with a lasting hold may raise, to ask the user for an `eval=` (see `doubt`).
            # A block's claim tells it not to, since the block has chosen eval mode.
            hold = hold_of(module)
            if hold is not None and hold.policy.methods_in_doubt:
                self._holds.append((hold, hold.block_claims))
                hold.block_claims = (*hold.block_claims, Claim("this block", True, True))

    def _find_held(self) -> set[nn.Module]:
        """The modules that an eager block would hold."""
        tree = self._tree
        swapped = {(owner, name) for block in [*_open, self] for owner, name, _ in block._slots}
        # The owners of the parameters under a block with `eval=True`, and of the parameters that
        # no freeze keeps in eval mode either.
        blocked, may_train = [], []
        for owner, name, param in tree.slots:
            record = mapped_record(owner, name)  # a compiler cannot reach the parameter's own
            if (owner, name) in swapped or (record and any_with_eval(record.blocks)):
                blocked.append(owner)
            elif not (record and record.is_frozen_with_eval(param)):
                may_train.append(owner)

        claims = self._all_claims()
        held, after_lapses = find_held_by_blocks(tree, blocked, may_train, claims)
        # A claim lapses if a parameter under its module may train. Inner blocks read the result.
        self._claims = {**claims, **after_lapses}

        # Some classes keep their mode, unless a whole network around them is held. `network` is
        # a glob for the class of that network, such as the detector around a detection head.
        networks = {}
        for module in tree.modules:
            is_exempt, network = exemption_of(type(module))
            if is_exempt:
                networks[module] = network
        return without_exempt(tree, held, networks, is_held)

    def _all_claims(self) -> Claims:
        """The claims of this block, and one that stands for those of any blocks around it."""
        selected = set(self._target.modules)
        claims: Claims = {}
        for module in self._tree.modules:
            stack = []
            # The fields are who claims, `eval`, and whether a selector picked this very module.
            if module in selected:
                stack.append(Claim("this block", True, module in self._target.picked_directly))
            if _is_claimed(module):
                stack.append(Claim("an outer block", True, True))
            if stack:
                claims[module] = tuple(stack)
        return claims

    def _set_modes(self, modes: dict[nn.Module, bool]) -> None:
        """Give these modules these modes, and leave all others in the mode that they have.

        It goes from the top down, to put right what an override of `train` does to its children.
        """
        wanted = [(module, modes.get(module, module.training)) for module in self._tree.modules]
        for module, mode in wanted:
            if module.training != mode:
                if defines_train(type(module)):
                    module.train(mode)
                module.training = mode


def _is_claimed(module: nn.Module) -> bool:
    """Whether an outer block, traced or not, has a claim on it."""
    hold = hold_of(module)
    stacks = [block._claims.get(module, ()) for block in _open]
    if hold is not None:
        stacks.append(hold.block_claims)
    return any(claim.eval for stack in stacks for claim in stack)
