"""Holding frozen modules in eval mode, so that their statistics stay still and dropout is off.

The main path:

- `hold` has the state of one module.
- `rules` says which modules are held, from the freezes and claims alone.
- `update` applies those rules after each change, and `switch` begins and ends the holds.
- `guard` intercepts `train()`, so that a held module stays in eval mode.

Special cases, which the main path calls but which can be read later:

- `lasting`: what a hold needs in order to outlast the call that began it.
- `rollback`: putting the modes back when a call fails.
- `own_train`: modules that override `train()`, and must hear of each change of their mode.
- `copies`: what a copy or a pickle of a held module gets.
- `policies`, `policy_hooks`, `repairs` and `for_call`: known classes in which eval mode does more
  than stop noise and statistics.
- `doubt` and `source`: unknown classes in which it may, about which we ask the user.
- `statistics`: a held BatchNorm under `update_bn`.
"""
