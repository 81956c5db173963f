"""Rules, search spaces and plans."""
