"""`measure`."""
