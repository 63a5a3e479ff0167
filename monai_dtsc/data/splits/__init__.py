"""Which cases belong together, and the side of the split that each is on."""
