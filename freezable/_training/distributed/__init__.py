"""Keeping DDP and FSDP2 in step with `requires_grad`, and warning of the engines that cannot be.

These wrappers read `requires_grad` once, when they wrap a model. Left alone, DDP never averages the
gradient of a parameter that is unfrozen later, and the ranks drift apart with no error.

Read in this order:

1. `ddp`: finding the DDP wrappers, and adding hooks to them.
2. `follower`: what those hooks do before and after a forward pass.
3. `agreement`: checking that all ranks have made the same change.
4. `missed`: noticing gradients that DDP does not average.
5. `reducer`: DDP's private parts, and building a new reducer from them.
6. `sharded`: FSDP2, and the engines that cannot follow. It can be read by itself.
"""
