"""peft. Its two files can be read in either order.

- `flags`: peft writes `requires_grad` itself, which must not undo a freeze.
- `saving`: peft saves only adapters, which must not lose base weights that have trained.
"""
