"""Remove outputs that are constant, or that the user does not want."""

from __future__ import annotations

import json
from dataclasses import replace

from onnxfix._toolkit.graph import Array, Model, dtypes, facts_of, prune_orphans
from onnxfix._toolkit.passes import (
    REMOVED_OUTPUT_PREFIX,
    Context,
    InputError,
    Interface,
    Outcome,
    SampleMap,
    brief,
    unknown_name,
)

# A larger value cannot be handed over in the metadata, so its output stays.
_RECORDED_ELEMENTS = 1 << 16


def remove_outputs(model: Model, context: Context) -> Outcome | None:
    """Remove each output that has the same value for every input, and keep that value in the model's metadata.

    Labels, indices and sizes that vary stay, unless --drop-int-outputs is given. The last output always stays.
    """
    options = context.options
    names = model.graph.output_names
    for name in (*options.drop_output, *options.keep_output):
        if name not in names:
            raise unknown_name("output", name, names)
    if not context.allows(Interface.REMOVE_OUTPUTS):
        return None
    if set(names) <= set(options.drop_output):
        raise InputError("--drop-output names every output. At least one must stay.")
    removed = _unwanted(model, context)
    if not removed:
        return None
    graph = replace(model.graph, outputs=tuple(port for port in model.graph.outputs if port.name not in removed))
    constants = {name: value for name, value in _constant_outputs(model).items() if name in removed}
    model = model.with_graph(prune_orphans(graph, model.graph))
    told = []
    for name in removed:
        if name in constants:
            value = json.dumps(constants[name].tolist(), default=float)
            model = model.with_metadata(REMOVED_OUTPUT_PREFIX + name, value)
            told.append(f"{name} (always {brief(value, 60)})")
        else:
            told.append(name)
    return Outcome(model, f"removed {', '.join(told)}", samples=SampleMap(dropped=constants))


def _constant_outputs(model: Model) -> dict[str, Array]:
    facts = facts_of(model)
    tensors = {name: facts[name].tensor for name in model.graph.output_names}
    return {name: tensor.array for name, tensor in tensors.items() if tensor and tensor.size <= _RECORDED_ELEMENTS}


def _unwanted(model: Model, context: Context) -> list[str]:
    options = context.options
    facts = facts_of(model)
    names = list(dict.fromkeys(model.graph.output_names))
    constants = _constant_outputs(model)
    unwanted = set(constants)
    if options.drop_int_outputs:
        unwanted.update(name for name in names if facts[name].dtype in dtypes.INTEGERS)
    unwanted -= context.pinned
    unwanted.update(options.drop_output)
    unwanted -= {*options.keep_output, *options.rename}
    if unwanted >= set(names):
        spare = [name for name in names if name not in options.drop_output]
        varying = [name for name in spare if name not in constants]
        unwanted.remove((varying or spare)[-1])
    return [name for name in names if name in unwanted]
