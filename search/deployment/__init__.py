"""Exports: writing, verifying, predicting and timing."""
