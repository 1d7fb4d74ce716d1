"""What the searches for earlier nodes found. Models repeat their layers, so a later node is often alike."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from onnxfix._graph import dtypes, schemas
from onnxfix._graph.facts import UNKNOWN, Fact
from onnxfix._graph.ir import Graph, Node, Port
from onnxfix._rewrite.builder import Builder, Outputs
from onnxfix._rewrite.patch import Patch
from onnxfix._rewrite.registry import Rule

# A float constant of more elements is a learned parameter.
_SETTING_ELEMENTS = 8


def likeness(node: Node, facts: Mapping[str, Fact]) -> Hashable:
    """Equal for nodes that differ only in their names, their neighbours and their learned parameters."""

    def operand(name: str) -> Hashable:
        fact = facts[name]
        return node.inputs.index(name), fact.stored, (fact.dtype, fact.shape) if _is_learned(fact) else fact.key

    operands = tuple(operand(name) if name else None for name in node.inputs)
    results = tuple((facts[name].dtype, facts[name].static_shape) if name else None for name in node.outputs)
    own = node.result if schemas.is_random(node) else ""  # Two of those must not come to share a seed.
    return node.kind, node.opset, node.attrs_key, tuple(node.marks), operands, results, own


def _is_learned(fact: Fact) -> bool:
    tensor = fact.tensor
    return bool(tensor and (tensor.is_weight or (tensor.size > _SETTING_ELEMENTS and fact.dtype in dtypes.FLOATS)))


@dataclass(frozen=True)
class Template:
    """A patch as a function of its node's inputs."""

    body: Graph
    # Has the rule's name and the caveats.
    caveats: Patch

    @staticmethod
    def of(node: Node, patch: Patch, facts: Mapping[str, Fact]) -> Template | None:
        """None unless the patch follows from the node's likeness alone."""
        if len(node.outputs) > 1 or node.bodies:
            return None
        operands = (facts[name] for name in node.inputs)
        if any(_is_learned(fact) or fact.container or fact.symbols is not None for fact in operands):
            return None
        inputs = tuple(Port(name, UNKNOWN) for name in node.inputs)
        body = Graph(tuple(patch.nodes), inputs, (Port(node.result, UNKNOWN),), dict(patch.constants))
        caveats = Patch(rule=patch.rule)
        caveats.take_caveats(patch)
        return None if body.free_names else Template(body, caveats)

    def write(self, g: Builder) -> Outputs:
        return g.inline(self.body, [g.value(name) if name else None for name in g.node.inputs])


@dataclass
class Precedents:
    """By a node's likeness and the circumstances of its search."""

    # The rule that was chosen, which is then tried first.
    winners: dict[Hashable, Rule] = field(default_factory=dict)
    # The patch itself. The target is asked again about each node of it, among its new neighbours.
    templates: dict[Hashable, Template | None] = field(default_factory=dict)
    # The nodes that had no patch which onnxruntime runs at full precision.
    unrunnable: set[Hashable] = field(default_factory=set)
