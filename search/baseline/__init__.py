"""Infers how the user's model is used: its preprocessing, its outputs, and whether its weights are trained."""
