"""Changes that the user asks for. They come before the passes, and each is checked against the model before it."""

from .batch import free_batch
from .cuts import cut
from .sizes import fix_sizes
from .values import fix_values

__all__ = ["cut", "fix_sizes", "fix_values", "free_batch"]
