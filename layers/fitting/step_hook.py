"""The callback with which a layer keeps its structure during training."""

from collections.abc import Callable

StepHook = Callable[[float, float], None]
"""Called after each optimiser step, with the progress of the sparsity schedule now and at the previous step.

Both go from 0 to 1 early in a trial, so that the network has time to adapt to the final structure.
"""
