"""Reading off what is frozen, and checking that it stays so."""
