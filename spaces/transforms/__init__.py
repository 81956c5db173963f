"""Applies a plan to a network."""
