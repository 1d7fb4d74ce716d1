"""What the driver is asked for, and what it gives back."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from onnxfix._graph.caveats import Condition, Cost
from onnxfix._graph.edits import Namer, rename_node
from onnxfix._graph.ir import Node
from onnxfix._graph.symbolic import Dim
from onnxfix._graph.tensor import Tensor
from onnxfix._rewrite.builder import Builder, Outputs
from onnxfix._rewrite.registry import Rule
from onnxfix._targets.target import Target

# The name that all steps between opsets go by.
CONVERSION = "opset"


@dataclass(frozen=True)
class Goal:
    """What the driver is asked for: an opset, a target, and the rules that it may use."""

    opset: int
    target: Target
    allowed_ops: Collection[str] = ()
    # Rules to use wherever they apply, needed or not.
    preferred: Collection[str] = ()
    skipped: Collection[str] = ()
    # If set, only these rules may start a rewrite.
    only: Collection[str] | None = None
    # By first output: the rules that failed their check there, and how.
    undone: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # By symbol: the smallest and the largest value that the user will give a dynamic size.
    bounds: Mapping[Dim, tuple[int, int]] = field(default_factory=dict)
    # To try a rule by itself: it starts the rewrite of each of its subjects, which is blocked if it declines.
    forced: Rule | None = None
    # Whether to try every fusion, and not only the preferred ones.
    fuses: bool = False


@dataclass
class Patch:
    """The nodes and constants that take one node's place."""

    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Tensor] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # The outermost lowering, or CONVERSION; empty where nothing changed.
    rule: str = ""
    # What must hold of the old node's inputs for the patch to be exact.
    conditions: set[Condition] = field(default_factory=set)
    # The float types, with fewer digits than the old node's, that it computes in.
    narrowed_to: set[int] = field(default_factory=set)
    costs: list[Cost] = field(default_factory=list)
    # For a fusion: the nodes before the old one that it replaces too.
    fused: list[Node] = field(default_factory=list)

    @staticmethod
    def of(g: Builder, results: Outputs) -> Patch:
        """What a builder has emitted, with its results under the names of its node's outputs."""
        names = g.heirs(results, filter(None, g.node.outputs))
        patch = Patch(list(g.nodes), dict(g.constants))
        patch.take_caveats(g)
        patch.rename(names)
        return patch

    def inherit(self, old: Node, node_names: Namer) -> None:
        """The last node with the old operator, or else the last of all, inherits the old name and notes."""
        heirs = [node for node in self.nodes if node.op == old.op] or self.nodes
        for index, node in enumerate(self.nodes):
            if node is heirs[-1]:
                self.nodes[index] = replace(node, name=old.name, notes=old.notes).with_marks(node.marks)
            elif old.name:
                self.nodes[index] = replace(node, name=node_names.fresh(f"{old.name}/{node.op}"))

    def take_caveats(self, other: Patch | Builder) -> None:
        self.warnings += other.warnings
        self.conditions |= other.conditions
        self.narrowed_to |= other.narrowed_to
        self.costs += other.costs

    def absorb(self, other: Patch) -> None:
        self.nodes += other.nodes
        self.constants.update(other.constants)
        self.take_caveats(other)
        if other.rule and self.rule in ("", CONVERSION):
            self.rule = other.rule

    def rename(self, names: Mapping[str, str]) -> None:
        self.nodes = [rename_node(node, names) for node in self.nodes]
        self.constants = {names.get(name, name): tensor for name, tensor in self.constants.items()}
