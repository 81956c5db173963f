"""Which plan to train next, for how long, and which point to select."""
