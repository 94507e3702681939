"""Random calls on random trees, against a slow and literal model of the rules."""

import copy
import pickle
import warnings
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

import freezable


class Plain(nn.Module):
    pass


class Freezable(freezable.FreezableModule):
    pass


class Listening(nn.Module):
    told = True

    def train(self, mode=True):
        self.told = mode
        return super().train(mode)


class FreezableListening(Listening, freezable.FreezableModule):
    pass


@dataclass(eq=False)
class Weight:
    flag: bool = True
    freezes: list = field(default_factory=list)  # [owner, eval, flag found]
    blocks: list = field(default_factory=list)

    def still(self):
        return not self.flag and any(eval for _, eval, _ in self.freezes)

    def undo(self, freeze):
        at = next(i for i, other in enumerate(self.freezes) if other is freeze)
        del self.freezes[at]
        if at < len(self.freezes):
            self.freezes[at][2] |= freeze[2]
        else:
            self.flag |= freeze[2]


@dataclass(eq=False)
class Node:
    weights: list
    children: list
    has_buffer: bool
    mode: bool = True  # the mode that it has whenever it is not held
    claims: list = field(default_factory=list)  # [owner, eval, direct]
    block_claims: list = field(default_factory=list)
    lasting: bool = False
    held: bool = False

    def nodes(self):
        return list(dict.fromkeys([self, *(n for child in self.children for n in child.nodes())]))

    def under(self):
        return list(dict.fromkeys(w for node in self.nodes() for w in node.weights))

    def everything(self):
        return self.nodes() + self.under()


def lapse(top, attribute, is_off, lost):
    """End the claims over anything that may train, and those of bare modules that go with them."""
    nodes = top.nodes()
    for node in nodes:
        if not all(map(is_off, node.under())):
            lost.setdefault(node, []).extend(getattr(node, attribute))
            setattr(node, attribute, [])
    for node in sorted(nodes, key=lambda n: -len(n.nodes())):  # parents first
        parents = [other for other in nodes if node in other.children]
        if (
            node.under()
            or node.has_buffer
            or any(c[1] for p in parents for c in getattr(p, attribute))
        ):
            continue
        gone = [claim[0] for parent in parents for claim in lost.get(parent, ())]
        claims = getattr(node, attribute)
        weak = [claim for claim in claims if not claim[2] and claim[0] in gone]
        if weak:
            lost.setdefault(node, []).extend(map(list, claims))
        for claim in weak:
            claim[1] = False
        if len(weak) == len(claims):
            setattr(node, attribute, [])


def settle(top, lost=None):
    def blocked(weight):
        return any(block.eval for block in weight.blocks)

    def off(weight):
        return weight.still() or blocked(weight)

    lapse(top, "claims", Weight.still, lost or {})
    lapse(top, "block_claims", off, {})
    for node in top.nodes():
        if node.weights:
            node.lasting = all(weight.still() for weight in node.under())
            node.held = all(map(off, node.under()))
        else:
            node.lasting = any(claim[1] for claim in node.claims)
            node.held = node.lasting or any(claim[1] for claim in node.block_claims)


@dataclass(eq=False)
class Block:
    eval: bool
    manager: object


class Machine(RuleBasedStateMachine):
    @initialize(data=st.data(), eager=st.booleans())
    def build(self, data, eager):
        """With `eager`, modules above a call follow at once, and every mode is checked.

        Otherwise they follow when they please, and modes are checked after `train()` on the top.
        """
        self.eager, self.blocks, self.real = eager, [], {}
        self.modes_before_blocks = None
        nodes, weights, orphans = [], [], []
        for last in [False] * data.draw(st.integers(1, 6)) + [True]:
            module = data.draw(st.sampled_from([Plain, Freezable, Listening, FreezableListening]))()
            node = Node([], [], data.draw(st.integers(0, 4)) == 0)
            for i in range(data.draw(st.integers(0, 2))):
                if weights and data.draw(st.integers(0, 4)) == 0:
                    weight = data.draw(st.sampled_from(weights))
                else:
                    weights.append(weight := Weight())
                    self.real[weight] = nn.Parameter(torch.zeros(1))
                node.weights.append(weight)
                module.register_parameter(f"w{i}", self.real[weight])
            if node.has_buffer:
                module.register_buffer("statistic", torch.zeros(1))
            chosen = (
                data.draw(st.lists(st.sampled_from(nodes), max_size=2, unique=True))
                if nodes
                else []
            )
            # A shared module without parameters would go by whichever parent was last seen.
            chosen = [child for child in chosen if child in orphans or child.under()]
            node.children = list(dict.fromkeys(chosen + orphans * last))
            orphans = [*(other for other in orphans if other not in node.children), node]
            for i, child in enumerate(node.children):
                module.add_module(f"m{i}", self.real[child])
            self.real[node] = module
            nodes.append(node)
        self.top = nodes[-1]

    def draw_call(self, data, needs_include=False):
        """A module, arguments for it, and what they select, pick directly and name."""
        root = data.draw(st.sampled_from([self.top, *self.top.nodes()]))
        targets = st.sampled_from(root.everything())

        def subtree(target):
            return target.everything() if isinstance(target, Node) else [target]

        include, exclude, direct, named = [], [], [root], []
        selected = root.everything()
        kind = data.draw(
            st.sampled_from(["object", "predicate", "none", "none"][: 4 - 2 * needs_include])
        )
        if kind == "object":
            target = data.draw(targets)
            include, selected, direct = [self.real[target]], subtree(target), [target]
            named = [node for node in root.nodes() if target in node.everything()]
        elif kind == "predicate" and root.under():
            selected = data.draw(st.lists(st.sampled_from(root.under()), min_size=1, unique=True))
            ids = {id(self.real[weight]) for weight in selected}
            include, direct = [lambda name, p: id(p) in ids], []
        if data.draw(st.integers(0, 3)) == 0:
            target = data.draw(targets)
            exclude, selected = (
                [self.real[target]],
                [s for s in selected if s not in subtree(target)],
            )

        def may_undo(entry):
            return entry[0] is root or entry[0] not in root.nodes() or entry[0] in named

        return root, include, exclude, selected, direct, may_undo

    def done(self, lost=None, lasting=True, released_from=None):
        """If the user has put `released_from` in eval mode, what its call releases stays so."""
        root, stay_in_eval = released_from, []
        if root and not root.mode and not root.held:
            stay_in_eval = [node for node in root.nodes() if node.lasting]
        if lasting:
            self.modes_before_blocks = None
        if self.eager:
            freezable.freeze(self.real[self.top], [])  # selects nothing, and visits everything
        settle(self.top, lost)
        for node in stay_in_eval:
            if not node.lasting:
                node.mode = False

    @staticmethod
    def push(root, targets, direct, eval):
        for target in targets:
            if isinstance(target, Weight):
                target.freezes.append([root, eval, target.flag])
                target.flag = False
            else:
                target.claims.append([root, eval, target in direct])

    @staticmethod
    def take_off(target, entry, lost):
        if isinstance(target, Weight):
            target.undo(entry)
        else:
            target.claims = [claim for claim in target.claims if claim is not entry]
            lost.setdefault(target, []).append(entry)

    @staticmethod
    def stack(target):
        return list(target.freezes if isinstance(target, Weight) else target.claims)

    @rule(data=st.data(), eval=st.sampled_from([True, True, False]))
    def freeze(self, data, eval):
        root, include, exclude, selected, direct, _ = self.draw_call(data)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This line has frozen")
            freezable.freeze(self.real[root], *include, exclude=exclude, eval=eval)
        self.push(root, selected, direct, eval)
        self.done()

    @precondition(lambda self: self.eager)
    @rule(data=st.data(), eval=st.booleans())
    def freeze_and_unfreeze_change_nothing(self, data, eval):
        root, include, exclude, selected, direct, _ = self.draw_call(data)
        if any(isinstance(target, Weight) for target in selected):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This line has frozen")
                freezable.freeze(self.real[root], *include, exclude=exclude, eval=eval)
            freezable.unfreeze(self.real[root], *include, exclude=exclude)
            # The one exception: in a model in eval mode, what they held stays in eval mode.
            blocks = {id(block): block for block in self.blocks}
            top, twin, *call = copy.deepcopy((self.top, root, selected, direct), blocks)
            self.push(twin, *call, eval)
            settle(top)
            if not twin.mode and not twin.held:
                for node, frozen in zip(root.nodes(), twin.nodes()):
                    if frozen.lasting and not node.lasting:
                        node.mode = False

    @rule(data=st.data())
    def unfreeze(self, data):
        root, include, exclude, selected, _, may_undo = self.draw_call(data)
        undos = {}
        for target in selected:
            reachable = list(filter(may_undo, self.stack(target)))
            if reachable:
                undos[target] = ([e for e in reachable if e[0] is root] or reachable)[-1]
        try:
            freezable.unfreeze(self.real[root], *include, exclude=exclude)
        except freezable.FreezableError:
            assert selected
            assert not any(self.eager or isinstance(target, Weight) for target in undos)
            return
        assert undos or not selected or not self.eager
        lost = {}
        for target, entry in undos.items():
            self.take_off(target, entry, lost)
        self.done(lost, released_from=root)

    @rule(data=st.data())
    def unfreeze_fully(self, data):
        root, include, exclude, selected, *_ = self.draw_call(data)
        freezable.unfreeze(self.real[root], *include, exclude=exclude, partial=False)
        lost = {}
        for target in selected:
            for entry in self.stack(target):
                self.take_off(target, entry, lost)
            target.flag = target.mode = True
        self.done(lost)

    @rule(data=st.data(), eval=st.booleans())
    def train_only(self, data, eval):
        root, include, exclude, selected, _, in_reach = self.draw_call(data, needs_include=True)
        # The freeze of a model beside this one stays, unless the selector is the object itself.
        callers = {freeze[0] for weight in root.under() for freeze in weight.freezes}
        beside = {by for by in callers if by not in root.nodes() and root not in by.nodes()}
        is_named = any(isinstance(selector, nn.Module | torch.Tensor) for selector in include)

        def may_undo(entry):
            return is_named if entry[0] in beside else in_reach(entry)

        trains = [
            w.flag or (any(f[2] for f in w.freezes) and all(map(may_undo, w.freezes)))
            for w in selected
            if isinstance(w, Weight)
        ]
        if not include or not any(trains):
            with pytest.raises(freezable.FreezableError):
                freezable.train_only(self.real[root], *include, exclude=exclude, eval=eval)
            return
        with warnings.catch_warnings():
            if beside and not is_named:
                warnings.filterwarnings("ignore", ".*because another model that has them is frozen")
            freezable.train_only(self.real[root], *include, exclude=exclude, eval=eval)
        lost = {}
        for target in root.everything():
            for entry in self.stack(target):
                if entry[0] is root or (target in selected and may_undo(entry)):
                    self.take_off(target, entry, lost)
        rest = [target for target in root.everything() if target not in selected]
        excluded = [child for node in root.nodes() if node in selected for child in node.children]
        self.push(root, rest, excluded, eval)
        self.done(lost, released_from=root)

    @rule(data=st.data(), eval=st.sampled_from([True, True, False]))
    def enter_block(self, data, eval):
        root, include, exclude, selected, direct, _ = self.draw_call(data)
        if not self.blocks:
            self.modes_before_blocks = self.modes()
        block = Block(
            eval, freezable.as_frozen(self.real[root], *include, exclude=exclude, eval=eval)
        )
        assert block.manager.__enter__() is self.real[root]
        self.blocks.append(block)
        for target in selected:
            if isinstance(target, Weight):
                target.blocks.append(block)
            elif eval:
                target.block_claims.append([block, True, target in direct])
        self.done(lasting=False)

    def forget(self, block):
        self.blocks.remove(block)
        for weight in self.top.under():
            weight.blocks = [other for other in weight.blocks if other is not block]
        for node in self.top.nodes():
            node.block_claims = [claim for claim in node.block_claims if claim[0] is not block]

    @precondition(lambda self: self.blocks)
    @rule(data=st.data())
    def leave_block(self, data):
        block = data.draw(st.sampled_from(self.blocks))
        block.manager.__exit__(None, None, None)
        self.forget(block)
        if not self.blocks and self.modes_before_blocks is not None:
            assert self.modes() == self.modes_before_blocks
        self.done(lasting=False)

    @rule(data=st.data(), mode=st.booleans())
    def train(self, data, mode):
        root = data.draw(st.sampled_from([self.top, *self.top.nodes()]))
        self.real[root].train(mode)
        for node in root.nodes():
            node.mode = mode if not node.held else node.mode or (mode and node.lasting)
        if root is self.top and isinstance(self.real[root], freezable.FreezableModule):
            for node in root.nodes():
                if node.weights:
                    assert self.real[node].training == (mode and not node.held)
        self.done()

    @precondition(lambda self: self.top.under())
    @rule(data=st.data(), flag=st.booleans())
    def set_flag_by_hand(self, data, flag):
        weight = data.draw(st.sampled_from(self.top.under()))
        if not weight.blocks:
            self.real[weight].requires_grad = weight.flag = flag
            self.done()

    @rule(how=st.sampled_from([copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]))
    def go_on_with_a_copy(self, how):
        twin = how(self.real[self.top])
        for block in list(self.blocks):
            block.manager.__exit__(None, None, None)
            self.forget(block)
        freezable.unfreeze(self.real[self.top], partial=False)  # must not reach the copy
        self.adopt(self.top, twin)
        settle(self.top)
        self.check()
        self.done()

    @precondition(lambda self: self.eager)
    @rule()
    def reload_the_freeze_state(self):
        top = self.real[self.top]
        state = freezable.freeze_state(top)
        freezable.load_freeze_state(top, state)
        assert freezable.freeze_state(top) == state

    @rule(call=st.sampled_from([freezable.freeze, freezable.unfreeze, freezable.train_only]))
    def refused_call(self, call):
        with pytest.raises(freezable.FreezableError):
            call(self.real[self.top], "*", "no such name")

    def adopt(self, node, module):
        self.real[node] = module
        for i, weight in enumerate(node.weights):
            self.real[weight] = getattr(module, f"w{i}")
        for i, child in enumerate(node.children):
            self.adopt(child, getattr(module, f"m{i}"))

    def modes(self):
        return [self.real[node].training for node in self.top.nodes()]

    @invariant()
    def check(self):
        for weight in self.top.under():
            assert self.real[weight].requires_grad == (weight.flag and not weight.blocks)
        for node in self.top.nodes():
            module = self.real[node]
            if self.eager:
                assert module.training == (node.mode and not node.held)
            assert getattr(module, "told", module.training) == module.training

    def teardown(self):
        if hasattr(self, "top"):
            top = self.real[self.top]
            expected = [w.flag or any(f[2] for f in w.freezes) for w in self.top.weights]
            assert list(freezable.grad_map(top).get("", {}).values()) == expected
            for block in self.blocks:
                block.manager.__exit__(None, None, None)
            freezable.unfreeze(top, partial=False)
            assert all(module.training and "train" not in vars(module) for module in top.modules())


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=max(settings().max_examples, 200), stateful_step_count=25
)
