"""Every boundary between two versions of an operator: unchanged, or crossed by a rule."""

from . import axes, operands, resize, softmax, unchanged

__all__ = ["axes", "operands", "resize", "softmax", "unchanged"]
