"""Saving and loading: weights, changes to weights, and freeze states."""
