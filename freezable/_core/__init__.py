"""Freezing itself: what is frozen, what is held in eval mode, and how each is undone.

The core keeps two kinds of state, and each kind is a stack, so that freezes can nest:

- Each parameter has a `Record`. It lists the `Freeze`s that keep `requires_grad` off, and each of
  those remembers the flag that it found.
- Each module has a `Hold`. It says whether the module is *held*, that is, kept in eval mode
  whatever `train()` asks for, and to which mode it returns. It lists `Claim`s, which are to a
  module what freezes are to a parameter.

A freeze is *lasting* if it comes from `freeze` or `train_only`, and ends only with a later call. A
*block* is the freeze of a `with as_frozen(...)` statement. To *release* is to end a freeze.

Read in this order. The first six steps follow one call from start to end.

1. `freeze`: select, push a freeze and a claim, and finish.
2. `record`: the stack of one parameter.
3. `edit`: the steps that every lasting call shares. `transaction` makes them all or nothing.
4. `eval_mode.hold`, then `eval_mode.rules`: the state of one module, and which modules are held.
5. `eval_mode.update` and `eval_mode.switch`: making the modes agree with those rules.
6. `eval_mode.guard`: what happens when somebody calls `train()`.
7. `unfreeze` and `train_only`, with `undo_scope`, which says which freezes a call may undo.
8. `blocks.block`: `as_frozen`.

The rest can wait until you need it. `grad_map` keeps records through copies and through the
replacement of a parameter, and `tokens` lets a freeze name the module that it was called on.
`listeners` tells other features of each change. `arguments`, `pitfalls`, `counts` and
`freeze_stats` are small, and say what they are for.
"""
