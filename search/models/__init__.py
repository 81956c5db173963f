"""Builds torch modules from a study's model name, checkpoint and start mode."""
