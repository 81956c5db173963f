"""Adapts a trained network to a lower input resolution."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from layers.errors import InputError
from layers.modules.outputs import list_outputs
from layers.modules.state import copy_model, create_probe, eval_mode
from spaces.definition.resolution import ImageSize
from spaces.transforms.fitting import LayerFitter
from spaces.transforms.norm_correction import NormCorrector


def resize_images(images: Tensor, size: ImageSize | None) -> Tensor:
    """Return a normalized NCHW batch at `size`, or the batch itself for None.

    This is Pillow's bilinear filter on floats, with which an export's inputs are resized.
    """
    if size is None or images.shape[2:] == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def check_input_sizes(model: nn.Module, shape: tuple[int, ...], sizes: Sequence[ImageSize]) -> None:
    """Raise InputError unless the model's outputs at each of `sizes` have the same shape as for inputs of `shape`."""
    expected_shape = _describe_output_shapes(model, shape)
    full_size = "{}x{}".format(*shape[1:])
    for height, width in sizes:
        if height > shape[1] or width > shape[2]:
            raise InputError(f"must be at most the images' size, {full_size}, got {height}x{width}.")
        try:
            output_shape = _describe_output_shapes(model, (shape[0], height, width))
        except Exception as error:  # the user's model may raise anything
            cause = str(error).partition("\n")[0].rstrip(".")
            raise InputError(
                f"the model runs on {full_size} inputs, but not on {height}x{width} ({type(error).__name__}: {cause}). "
                "List only sizes that it takes, or give it global pooling before its head."
            ) from None
        if output_shape != expected_shape:
            raise InputError(
                f"needs outputs whose shape does not depend on the input's size, but a batch gives {expected_shape} "
                f"at {full_size} and {output_shape} at {height}x{width}."
            )


def _describe_output_shapes(model: nn.Module, shape: tuple[int, ...]) -> str:
    with eval_mode(model):
        return ", ".join(str(tuple(output.shape)) for output in list_outputs(model(create_probe(model, shape))))


def correct_norms_for_size(fitter: LayerFitter, size: ImageSize) -> nn.Module:
    """Return a copy of the fitter's model whose batch norms are corrected for inputs of `size`."""
    model = copy_model(fitter.model)
    # The corrector feeds both models the same batch.
    with model.register_forward_pre_hook(lambda _, inputs: resize_images(inputs[0], size)):
        NormCorrector(fitter.model, fitter.images).correct_norms(model)
    return model


def create_resized_fitter(fitter: LayerFitter, size: ImageSize) -> LayerFitter:
    """Return the fitter for plans whose resolution is `size`."""
    return LayerFitter(correct_norms_for_size(fitter, size), resize_images(fitter.images, size))
