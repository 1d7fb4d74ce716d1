"""Which opsets a node could have been written for, and whether that choice changes what it computes."""

from __future__ import annotations

from collections.abc import Mapping

from onnxfix._toolkit.graph import Fact, Node, schemas
from onnxfix._toolkit.rules import rules


def fitting_opsets(node: Node) -> list[int]:
    opsets = range(schemas.OLDEST_OPSET, schemas.NEWEST_OPSET + 1)
    fits = {schema for schema in schemas.history(node.op) if not schema.misfit(node) and _spelling_fits(node, schema)}
    return [opset for opset in opsets if schemas.find(node.op, opset) in fits]


def _spelling_fits(node: Node, schema: schemas.Schema) -> bool:
    if node.op == "GridSample" and "mode" in node.attrs and node.attrs["mode"] != "nearest":
        return str(node.attrs["mode"]).startswith("bi") == (schema.version < 20)
    if node.op == "Split" and schema.version >= 18:
        return any(node.inputs[1:]) or "num_outputs" in node.attrs
    return True


def fits(node: Node) -> bool:
    schema = schemas.of(node)
    return schema is not None and not schema.misfit(node) and _spelling_fits(node, schema)


def change_of_meaning(node: Node, low: int, high: int, facts: Mapping[str, Fact]) -> int | None:
    """A version above `low` and up to `high` at which this very node starts to compute something else."""
    for version in range(low + 1, high + 1):
        if f"{node.op}-{version}" in rules().upgrades and _is_affected(node, facts):
            return version
    return None


def _is_affected(node: Node, facts: Mapping[str, Fact]) -> bool:
    if node.op in ("Softmax", "LogSoftmax", "Hardmax"):
        rank = facts[node.inputs[0]].rank
        return node.attrs.get("axis", 1) not in (-1, rank and rank - 1)
    return node.op not in ("GridSample", "Split")  # Only their spelling changed.
