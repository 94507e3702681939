"""`as_frozen`."""
