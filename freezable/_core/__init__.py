"""The verbs: lasting freezes, blocks, and frozen statistics."""
