"""What is frozen and held, and the transaction in which that changes."""
