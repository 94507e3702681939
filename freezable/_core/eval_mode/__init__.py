"""Holding frozen modules in eval mode."""
