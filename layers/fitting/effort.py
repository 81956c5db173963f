"""How much data and computation a fit uses."""

import math
from dataclasses import dataclass

_MIN_IMAGES = 8
_LARGE_MAP_PIXELS = 2048  # a larger map counts as several images


@dataclass(frozen=True)
class FitEffort:
    patches_per_weight: float  # of one filter
    min_patches: int
    max_patches: int
    min_images: int  # for variety, since the patches of one image are alike
    max_views: int  # of one image: itself, and augmented copies
    admm_steps: int
    refinement_steps: int
    is_sequential: bool  # whether each layer is fitted on the outputs of its fitted predecessors

    def count_patches(self, filter_length: int) -> int:
        return min(self.max_patches, max(self.min_patches, round(self.patches_per_weight * filter_length)))

    def count_images(self, filter_length: int, pixel_count: int) -> int:
        """Return the images that a layer needs, given its weights in one filter and its output pixels in one image."""
        min_images = min(self.min_images, max(_MIN_IMAGES, self.min_images * _LARGE_MAP_PIXELS // pixel_count))
        return max(min_images, math.ceil(self.count_patches(filter_length) / pixel_count))


QUICK = FitEffort(
    patches_per_weight=4,
    min_patches=2048,
    max_patches=3072,
    min_images=32,
    max_views=2,
    admm_steps=6,
    refinement_steps=2,
    is_sequential=False,
)
"""For tables and short trials. Layers are fitted independently, so plans share their fits."""

THOROUGH = FitEffort(
    patches_per_weight=24,
    min_patches=16384,
    max_patches=49152,
    min_images=96,
    max_views=6,
    admm_steps=20,
    refinement_steps=4,
    is_sequential=True,
)
"""For a model that gets little or no training."""

EFFORTS = {"quick": QUICK, "thorough": THOROUGH}
