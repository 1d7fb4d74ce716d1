"""How a model is to be built. The printed command and the run that confirms it both follow this."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import Template

from onnxfix._graph import dtypes
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model, Port
from onnxfix._targets.objections import QUANTIZERS
from onnxfix._targets.shape_tensors import size_inputs
from onnxfix._targets.target import Target

# The smallest and the largest shape of an input.
Ranges = Mapping[str, Sequence[Sequence[int]]]
_NARROW_FLOATS = dtypes.HALVES | {dtypes.BY_NAME[name] for name in ("float8e4m3fn", "float4e2m1")}


@dataclass(frozen=True)
class Use:
    """What a build needs to know beyond the file."""

    ranges: Ranges = field(default_factory=dict)
    # Whether the runtime may compute float32 tensors in float16.
    fp16: bool = False
    # The names of the nodes that must then stay in float32.
    kept: Sequence[str] = ()
    # The files of weights beside the model.
    data_files: Sequence[str] = ()

    def templates(self, target: Target, model: Model) -> list[str]:
        """The parts of the target's usage that apply."""
        stated = target.usage
        facts = facts_of(model)
        nodes = list(model.graph.all_nodes())
        types = {facts[name].dtype for node in nodes for name in (*node.inputs, *node.outputs) if name}
        is_typed = bool(stated.if_typed and types & _NARROW_FLOATS and not self.fp16)
        parts = [(stated.text, True), (stated.if_dynamic, bool(varying_inputs(target, model)))]
        if is_typed:
            parts.append((stated.if_typed, True))
        else:
            parts += [
                (stated.if_quantized, any(node.kind in QUANTIZERS for node in nodes)),
                (stated.if_fp16, self.fp16 or dtypes.FLOAT16 in types),
                (stated.if_kept_in_float32, bool(self.layers(model)["layers"])),
            ]
        return [template for template, applies in parts if applies and template]

    def layers(self, model: Model) -> dict[str, str]:
        """$layers and $float_layers. An output type would undo a Cast to integers, so only float results get one."""
        facts = facts_of(model)
        kept = set(self.kept)
        nodes = {node.name: node for node in model.graph.all_nodes() if node.name in kept}
        precisions = []
        results = []
        for node in filter(None, map(nodes.get, self.kept)):
            gives_floats = [facts[name].dtype in dtypes.FLOATS for name in node.outputs if name]
            if any(gives_floats) or any(facts[name].dtype in dtypes.FLOATS for name in node.inputs if name):
                precisions.append(f"{node.name}:fp32")
            if node.op == "TopK" and gives_floats[0]:
                results.append(f"{node.name}:fp32+int32")
            elif all(gives_floats):
                results.append(f"{node.name}:fp32")
        return {"layers": ",".join(precisions), "float_layers": ",".join(results)}

    def words(self, target: Target, model: Model, values: Mapping[str, str]) -> list[str]:
        """A shell command, without its comments, and without a flag whose list of layers is empty."""
        layers = self.layers(model)
        lines = [line for template in self.templates(target, model) for line in template.splitlines()]
        words = map(Template, shlex.split("\n".join(line for line in lines if not is_comment(line))))
        return [
            word.safe_substitute(values, chip=target.chip, **layers)
            for word in words
            if all(layers.get(name) != "" for name in word.get_identifiers())
        ]


def is_comment(line: str) -> bool:
    return line.startswith("# ")


def varying_inputs(target: Target, model: Model) -> list[Port]:
    """The inputs with a dynamic size, and those whose values are sizes."""
    if target.implicit_batch:
        return []
    sizes = size_inputs(model)
    return [port for port in model.graph.inputs if port.fact.static_shape is None or port.name in sizes]
