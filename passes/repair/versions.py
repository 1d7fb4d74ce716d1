"""Opset imports, the IR version and metadata."""

from __future__ import annotations

import collections
from dataclasses import replace

import onnx

from onnxfix._toolkit.graph import Model, Namer, copy_without, facts_of, map_nodes, schemas
from onnxfix._toolkit.passes import UnsupportedError

from .meanings import change_of_meaning, fitting_opsets
from .wording import ambiguous, some

# Of the opsets that fit, the first that is no newer than this one is the most widely read.
_COMMON_OPSET = 17


def repair_stamps(model: Model, found: list[str]) -> Model:
    if not schemas.OLDEST_OPSET <= model.opset <= schemas.NEWEST_OPSET:
        opset = _opset_that_fits(model)
        fault = "there was no opset import" if model.opset < 1 else f"opset {model.opset} is not one that runtimes have"
        found.append(f"{fault}; the nodes fit opset {opset}")
        model = _stamped(model, opset)
    if missing := sorted({node.domain for node in model.graph.all_nodes()} - {"", *model.domains}):
        found.append(f"added the opset import for {some(missing)}")
        graph = map_nodes(model.graph, lambda node: replace(node, opset=1) if node.domain in missing else node)
        model = replace(model, graph=graph, domains={**model.domains, **dict.fromkeys(missing, 1)})
    if not 3 <= model.ir_version <= onnx.IR_VERSION:
        version = max(8 if model.header.functions else 4, schemas.ir_version_for(model.opset))
        found.append(f"IR version {model.ir_version} -> {version}, which holds all that the model uses")
        model = replace(model, ir_version=version)
    elif model.ir_version == 3 and model.graph.constants.keys() - {port.name for port in model.listed_weights}:
        # Constant nodes count as initializers here, so this is no fault of the file.
        model = replace(model, ir_version=4)
    return _with_unique_metadata_keys(model, found)


def _with_unique_metadata_keys(model: Model, found: list[str]) -> Model:
    """Runtimes read the last value of a key. An earlier one that differs is kept under a new key."""
    entries = [(entry.key, entry.value) for entry in model.header.metadata_props]
    last = dict(entries)
    if len(last) == len(entries):
        return model
    header = copy_without(model.header, "metadata_props")
    keys = Namer(last)
    for key, value in dict.fromkeys(entries):
        header.metadata_props.add(key=key if value == last[key] else keys.fresh(key), value=value)
    counts = collections.Counter(key for key, _ in entries)
    found.append(f"made the metadata key {some([key for key, count in counts.items() if count > 1])} unique")
    return replace(model, header=header)


def _stamped(model: Model, opset: int) -> Model:
    graph = map_nodes(model.graph, lambda node: node if node.domain else replace(node, opset=opset))
    return replace(model, graph=graph, opset=opset)


def _opset_that_fits(model: Model) -> int:
    nodes = [node for node in model.graph.all_nodes() if schemas.is_standard(node)]
    if 1 <= model.opset < schemas.OLDEST_OPSET:
        for node in nodes:
            if (schema := schemas.find(node.op, schemas.OLDEST_OPSET)) and (why := schema.misfit(node)):
                raise UnsupportedError(
                    f"The model has opset {model.opset}, and onnxfix converts only from opset {schemas.OLDEST_OPSET} "
                    f"on: at {node.label!r}, {why}. Export it again at a newer opset."
                )
        return schemas.OLDEST_OPSET
    candidates = set(range(schemas.OLDEST_OPSET, schemas.NEWEST_OPSET + 1))
    for node in nodes:
        # A node that fits none of the remaining opsets is converted by the repair of forms.
        candidates = candidates.intersection(fitting_opsets(node)) or candidates
    low = min(candidates)
    high = max(candidates)
    facts = facts_of(_stamped(model, high))
    for node in nodes:
        if version := change_of_meaning(node, low, high, facts):
            if model.opset < 1:
                raise ambiguous(
                    f"The file names no opset, and {node.op} changed its meaning at opset {version}",
                    f"{node.label!r} means what it does at opset {version - 1}",
                    f"what it does at opset {version}",
                    "Set the model's opset_import to the one it was written for",
                )
            candidates = {opset for opset in candidates if opset >= version}
    return min(candidates, key=lambda opset: (opset > _COMMON_OPSET, abs(opset - _COMMON_OPSET)))
