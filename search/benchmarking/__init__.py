"""Latency and accuracy measurements on the target."""
