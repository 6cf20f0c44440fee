"""Sampling images, and choosing among boxes: the module `eshkol/vision`."""

from eshkol_lang.ops.boxes import crop_and_resize, non_max_suppression, roi_align, roi_pool
from eshkol_lang.ops.images import center_crop_pad, decode_image
from eshkol_lang.ops.patches import argmax_pool, fold_patches, lp_pool, max_unpool
from eshkol_lang.ops.warping import affine_grid, deform_conv, grid_sample

__all__ = [
    "affine_grid",
    "argmax_pool",
    "center_crop_pad",
    "crop_and_resize",
    "decode_image",
    "deform_conv",
    "fold_patches",
    "grid_sample",
    "lp_pool",
    "max_unpool",
    "non_max_suppression",
    "roi_align",
    "roi_pool",
]
