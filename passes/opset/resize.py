"""Upsample, Resize, GridSample and RoiAlign, whose defaults and modes shifted between opsets."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxfix._toolkit.cases import F32, Case, const
from onnxfix._toolkit.rules import Builder, Outputs, Value, downgrade, require, upgrade

from ..lower.nn.resize import exact_scales

_EMPTY = np.zeros(0, np.float32)
_ASYMMETRIC: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric"}


@downgrade("Resize-19", Case(F32(1, 2, 4, 5), None, const([1, 1, 2, 2]), mode="linear"))
def resize_without_symmetric(g: Builder, coordinate_transformation_mode: str) -> Outputs:
    require(coordinate_transformation_mode != "half_pixel_symmetric", "Resize-18 has no half_pixel_symmetric")
    return g.older()


@downgrade("Resize-18", Case(F32(1, 2, 4, 5), None, None, [1, 2, 8, 7], antialias=0))
def resize_without_idle_options(g: Builder, mode: str, antialias: int, keep_aspect_ratio_policy: str) -> Outputs:
    policy = keep_aspect_ratio_policy if g.operands.given("sizes") else None
    return g.older(antialias=None if mode == "nearest" else antialias, keep_aspect_ratio_policy=policy)


@downgrade("Resize-13", Case(F32(1, 2, 4, 5), None, None, [1, 2, 8, 7], mode="linear"))
def resize_with_empty_operands(g: Builder, roi: Value | None, scales: Value | None) -> Outputs:
    return g.older(roi=roi or g.const(_EMPTY), scales=scales or g.const(_EMPTY))


@downgrade(
    "Resize-11",
    Case(F32(1, 2, 4, 5), _EMPTY, const([1, 1, 2, 1.5]), mode="linear", **_ASYMMETRIC),
    Case(F32(1, 2, 4, 5), _EMPTY, _EMPTY, [1, 2, 8, 10], nearest_mode="floor", static=True, **_ASYMMETRIC),
    Case(F32(1, 2, 4, 5), _EMPTY, const([1, 1, 2, 2]), mode="linear", declines="asymmetric"),
)
def resize_by_scales(
    g: Builder, x: Value, scales: Value, mode: str, nearest_mode: str, coordinate_transformation_mode: str
) -> Outputs:
    require(coordinate_transformation_mode == "asymmetric", "Resize-10 has only asymmetric coordinates")
    require(mode != "cubic", "Resize-10 has no cubic mode")
    if g.operands.given("sizes"):
        scales = exact_scales(g, x)
    if mode == "nearest":
        # Resize-10 rounds down where it enlarges, and up where it shrinks.
        enlarges = scales.known is not None and (scales.known >= 1).all()
        require(nearest_mode == "floor" and enlarges, "Resize-10 rounds to the nearest pixel in another way")
    return g.at(10, "Resize", 1, x, scales, mode=mode)


@downgrade("Resize-10", Case(F32(1, 2, 4, 5), const([1, 1, 2, 3])))
def resize_to_upsample(g: Builder, x: Value, scales: Value, mode: str) -> Outputs:
    require(scales.known is not None and (scales.known >= 1).all(), "Upsample can only enlarge")
    return g.at(9, "Upsample", 1, x, scales, mode=mode)


@upgrade(
    "Upsample-10 Resize-11",
    Case(F32(1, 2, 4, 5), const([1, 1, 2, 1.5]), op="Upsample"),
    Case(F32(1, 2, 4, 5), scales=[1.0, 1.0, 2.0, 2.0], mode="linear", op="Upsample", opset=7),
    Case(F32(1, 2, 5, 7), const([1, 1, 1.5, 0.6]), op="Resize"),
)
def resize_with_stated_modes(g: Builder, x: Value, mode: str) -> Value:
    scales = g.inputs[1] if len(g.inputs) > 1 else g.const(g.operands.get("scales"))
    assert scales
    if mode != "nearest":
        return g.Resize(x, None, scales, mode="linear", **_ASYMMETRIC)
    if g.node.op == "Upsample" or (scales.known is not None and (scales.known >= 1).all()):
        return g.Resize(x, None, scales, nearest_mode="floor", **_ASYMMETRIC)
    shrunk = g.Resize(x, None, g.Min(scales, 1), nearest_mode="ceil", **_ASYMMETRIC)
    if scales.known is not None and (scales.known <= 1).all():
        return shrunk
    return g.Resize(shrunk, None, g.Max(scales, 1), nearest_mode="floor", **_ASYMMETRIC)


@downgrade("GridSample-20", Case(F32(1, 2, 4, 5), F32(1, 3, 3, 2), mode="cubic"))
def grid_sample_with_old_names(g: Builder, x: Value, mode: str) -> Outputs:
    require(x.rank == 4, "GridSample-16 samples only images")
    return g.older(mode=mode if mode == "nearest" else f"bi{mode}")


@upgrade("GridSample-20", Case(F32(1, 2, 4, 5), F32(1, 3, 3, 2)))
def grid_sample_with_new_names(g: Builder, mode: str) -> Outputs:
    return g.same(mode=mode.removeprefix("bi"))


_ROIS = F32(1, 2, 8, 8), const([[0, 1, 5, 6], [2, 2, 2.5, 7]]), [0, 0]


@downgrade(
    "RoiAlign-16",
    Case(*_ROIS, output_height=2, coordinate_transformation_mode="output_half_pixel"),
    Case(*_ROIS, declines="half_pixel"),
)
def roi_align_without_shift(g: Builder, coordinate_transformation_mode: str) -> Outputs:
    """Shifting the boxes by half a pixel is not enough: RoiAlign-10 also widens each box to one pixel."""
    require(coordinate_transformation_mode == "output_half_pixel", "RoiAlign-10 has no half_pixel coordinates")
    return g.older(coordinate_transformation_mode=None)


@upgrade("RoiAlign-16", Case(*_ROIS, output_width=3))
def roi_align_with_stated_mode(g: Builder) -> Outputs:
    return g.same(coordinate_transformation_mode="output_half_pixel")
