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
from ..eval_mode.policy_hooks import add_eval_hooks_while_traced
from ..eval_mode.rules import Claims, find_held_by_blocks, without_exempt
from ..grad_map import record_by_owner_and_name
from ..record import Claim, any_keeps_eval_mode

#: The open blocks with `eval=True`. Records and holds do not know of them.
_open: list["TracedBlock"] = []


class TracedBlock:
    """One block over one model. It remembers what it replaces, and `close` puts that back."""

    def __init__(self, tree: Tree, target: Target) -> None:
        self._tree = tree
        self._target = target
        chosen = set(target.params)
        #: Each place where a chosen parameter is registered. A tied parameter has several.
        self._slots = [(owner, name, param) for owner, name, param in tree.slots if param in chosen]
        #: The claims on each module while this block is open. Blocks inside this one read them.
        self._claims: Claims = {}
        #: For each module that this block holds, its earlier mode and its earlier dicts of hooks.
        self._modes: dict[nn.Module, bool] = {}
        self._hooks: dict[nn.Module, dict[str, object]] = {}
        #: Each hold to which this block has added a claim, with the `block_claims` that it had.
        self._claims_to_restore: list[tuple[Hold, tuple[Claim, ...]]] = []

    def open(self) -> None:
        """Put detached tensors in the parameters' places, since a trace cannot change flags.

        With `eval=True`, this first puts the frozen modules in eval mode.
        """
        if self._target.eval:
            self._hold_modules()
        detached = {param: param.detach() for _, _, param in self._slots}
        for owner, name, param in self._slots:
            _make_tracer_notice_changes_to(owner)
            own_parameters(owner)[name] = detached[param]
        # Reading a parameter back shows whether the tracer has followed the swap.
        swap_was_missed = any(getattr(owner, name).requires_grad for owner, name, _ in self._slots)
        if swap_was_missed:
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
        for hold, claims in self._claims_to_restore:
            hold.block_claims = claims
        self._set_modes(self._modes)

    def _hold_modules(self) -> None:
        """Put the modules that an eager block would hold in eval mode, and note what to restore."""
        tree = self._tree
        claims = self._all_claims()
        under_blocks, may_train = self._owners_by_state()
        # Find the modules that the open blocks hold. If a parameter under a module may train, the
        # module loses its claims. `changed_claims` maps each module that lost any to what is left.
        held, changed_claims = find_held_by_blocks(tree, under_blocks, may_train, claims)
        # Leave out the modules that need training mode even when frozen, such as a detection head.
        # A head stays held if its whole detector is held. If the detector lies outside the tree,
        # the head stays held only if `is_held` says that it is held already.
        held = without_exempt(tree, held, _exemptions(tree), was_held=is_held)
        self._claims = {**claims, **changed_claims}
        _open.append(self)

        self._modes = {module: module.training for module in tree.modules if module in held}
        self._set_modes(dict.fromkeys(self._modes, False))
        for module, mode in self._modes.items():
            # Some classes need hooks that make up for unwanted effects of eval mode.
            self._hooks[module] = add_eval_hooks_while_traced(module, mode)
            self._suppress_error_asking_for_eval(module)

    def _owners_by_state(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """Return two lists of modules, from which the caller works out which modules to hold.

        Each parameter adds the module that owns it to at most one list:

        - `under_blocks`, if a block with `eval=True`, traced or not, covers the parameter.
        - `may_train`, if the parameter trains, or is frozen without eval mode.
        - Neither, if only a lasting freeze asks for eval mode. Such a parameter gives this block no
          reason to hold a module, and does not prevent a hold either.
        """
        swapped = {(owner, name) for block in [*_open, self] for owner, name, _ in block._slots}
        under_blocks, may_train = [], []
        for owner, name, param in self._tree.slots:
            # A compiler cannot trace `record_of(param)`, so ask the owner for the record.
            record = record_by_owner_and_name(owner, name)
            if (owner, name) in swapped or (record and any_keeps_eval_mode(record.blocks)):
                under_blocks.append(owner)
            elif not (record and record.is_frozen_with_eval(param)):
                may_train.append(owner)
        return under_blocks, may_train

    def _all_claims(self) -> Claims:
        """Map each module that this block or an outer block has selected to its claims.

        A module gets at most two claims: one for this block, and one for all the outer blocks.

        `picked_directly` matters for a layer with no parameters or buffers, such as dropout. If a
        parameter under the layer's parent still trains, the parent loses its claim, and so does the
        layer. But the layer keeps its claim if a selector picked it directly, and not as a child.
        """
        selected = set(self._target.modules)
        claims: Claims = {}
        for module in self._tree.modules:
            stack = []
            if module in selected:
                is_direct = module in self._target.picked_directly
                stack.append(Claim(by="this block", eval=True, picked_directly=is_direct))
            if _is_claimed(module):
                # The outer block has already decided that this claim holds the module. Mark the
                # claim as picked directly, so that it stays even if the parent loses its claim.
                stack.append(Claim(by="an outer block", eval=True, picked_directly=True))
            if stack:
                claims[module] = tuple(stack)
        return claims

    def _suppress_error_asking_for_eval(self, module: nn.Module) -> None:
        """Keep a frozen module from raising the error that asks the user to choose an `eval=`.

        After a `freeze` without `eval=`, a module whose code reads `self.training` may raise that
        error. This block has chosen eval mode, so there is nothing to ask. The error is skipped
        while the module's `Hold` has any `block_claims`, so we add one.
        """
        hold = hold_of(module)
        if hold is not None and hold.policy.methods_needing_explicit_eval:
            self._claims_to_restore.append((hold, hold.block_claims))
            claim = Claim(by="this block", eval=True, picked_directly=True)
            hold.block_claims = (*hold.block_claims, claim)

    def _set_modes(self, modes: dict[nn.Module, bool]) -> None:
        """Give these modules these modes, and leave all others in the mode that they have.

        If a class overrides `train`, we call that method, since it may do more than set the mode.
        The call may change the children's modes too. So we note every module's wanted mode first,
        and set each child's mode after its parent's.
        """
        wanted = [(module, modes.get(module, module.training)) for module in self._tree.modules]
        for module, mode in wanted:
            if module.training != mode:
                if defines_train(type(module)):
                    module.train(mode)
                module.training = mode


def _make_tracer_notice_changes_to(module: nn.Module) -> None:
    """Assign an attribute of the module, which changes nothing.

    Without that, torch 2.6's strict export would miss a write to the module's dict of parameters.
    """
    module.training = module.training


def _exemptions(tree: Tree) -> dict[nn.Module, str]:
    """Find the modules that need training mode, unless the whole network around them is held.

    A detection head, for example, computes its losses only in training mode. The result maps each
    such module to a glob that matches the class name of its network, as "*ForObjectDetection" does.
    """
    exemptions = {}
    for module in tree.modules:
        is_exempt, network_glob = exemption_of(type(module))
        if is_exempt:
            exemptions[module] = network_glob
    return exemptions


def _is_claimed(module: nn.Module) -> bool:
    """Whether an outer block, traced or not, has a claim that keeps the module in eval mode."""
    hold = hold_of(module)
    stacks = [block._claims.get(module, ()) for block in _open]
    if hold is not None:
        stacks.append(hold.block_claims)
    return any(claim.eval for stack in stacks for claim in stack)
