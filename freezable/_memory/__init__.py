"""What saves memory or time."""
