"""Optimizers, flat vectors, frozen entries and distributed runs."""
