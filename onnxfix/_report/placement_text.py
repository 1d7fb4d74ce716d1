"""The report's `placement`, in words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnxfix._support.wording import counted, tally


def placement_sentence(placement: Mapping[str, Any]) -> str:
    """It ends in a colon if the nodes are to follow."""
    accelerator = placement["accelerator"]
    source = "as the runtime reports" if placement["source"] == "runtime" else "by the target's rules"
    count = len(placement["nodes"])
    if not count:
        return f"All but arithmetic on shapes runs on the {accelerator}, {source}."
    fall = "1 node falls" if count == 1 else f"{count} nodes fall"
    left = f"The {accelerator} runs the rest in {counted(placement['partitions'], 'partition')}"
    if not placement["partitions"]:
        left = f"Nothing runs on the {accelerator}"
    return f"{fall} back to the CPU, {source}. {left}:"


def gain_sentence(before: Mapping[str, Any] | None, after: Mapping[str, Any] | None) -> str | None:
    """For `check`: what a repair would leave to the CPU, if that is other nodes."""
    if (
        not before
        or not after
        or [each["node"] for each in before["nodes"]] == [each["node"] for each in after["nodes"]]
    ):
        return None
    left = tally(each["operator"] for each in after["nodes"]) or "nothing"
    return f"After a repair, {left} would fall back."
