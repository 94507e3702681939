"""Optimizers: their parameter groups, and what happens around their steps."""
