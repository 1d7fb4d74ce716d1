"""How repairs and ambiguities are told."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfix._toolkit.passes import UnsupportedError


def some(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    shown = ", ".join(distinct[:3])
    return f"{shown} and {len(distinct) - 3:,} more" if len(distinct) > 3 else shown


def ambiguous(
    fault: str, first: str, second: str, way_out: str = "Correct this where the model is made"
) -> UnsupportedError:
    return UnsupportedError(
        f"The model is invalid, and has two readings that compute different things. {fault}: "
        f"either {first}, or {second}. {way_out}."
    )
