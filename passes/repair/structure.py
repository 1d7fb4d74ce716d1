"""One definition per tensor name, unique node names, and nodes after those that they read."""

from __future__ import annotations

import collections
from collections.abc import MutableMapping
from dataclasses import replace

from onnxfix._toolkit.graph import Graph, Model, Namer, Node, Port, map_graphs
from onnxfix._toolkit.passes import InputError

from .wording import ambiguous, some


def repair_structure(model: Model, found: list[str]) -> Model:
    graph = model.graph
    names = [name for inner in graph.graphs() for name in inner.own_names]
    if len(names) != len(set(names)):
        resolver = _Resolver(Namer(names))
        graph = resolver.resolve(graph, collections.ChainMap())
        if resolver.rewritten:
            found.append(f"gave each write of {some(resolver.rewritten)} a name of its own")
    moved: list[str] = []
    renamed: list[str] = []
    graph = map_graphs(graph, lambda inner: _with_unique_node_names(_sorted(inner, moved), renamed))
    if graph.free_names:
        missing = graph.free_names[0]
        reader = next((f"{n.op} {n.label!r} reads" for n in graph.all_nodes() if missing in n.inputs), "An output is")
        raise InputError(f"{reader} {missing!r}, which nothing produces. Correct the tool that edited the model.")
    if moved:
        found.append(f"moved {some(moved)} before the nodes that read them")
    if renamed:
        found.append(f"made the node name {some(renamed)} unique")
    return model.with_graph(graph)


class _Resolver:
    """A reader gets the latest write before it, and an inner definition hides an outer one."""

    def __init__(self, namer: Namer) -> None:
        self._namer = namer
        self._claimed: set[str] = set()
        self.rewritten: list[str] = []

    def _claim(self, name: str) -> str:
        name = self._namer.fresh(name) if name in self._claimed else name
        self._claimed.add(name)
        return name

    def resolve(self, graph: Graph, outer: collections.ChainMap[str, str]) -> Graph:
        inputs = {port.name: port for port in graph.inputs}
        if any(port.fact.key != inputs[port.name].fact.key for port in graph.inputs):
            twice = collections.Counter(graph.input_names).most_common(1)[0][0]
            raise InputError(f"Two different inputs are called {twice!r}. Rename one where the model is made.")
        self.rewritten += [name for name, count in collections.Counter(graph.input_names).items() if count > 1]
        current = outer.new_child({name: self._claim(name) for name in (*inputs, *graph.constants)})
        declared = dict(current.maps[0])
        writes = self._names_for_writes(graph, current)
        nodes = []
        for node in graph.nodes:
            for name in node.reads:
                if name not in current and name in writes:
                    raise _two_writers(graph, name, f"{node.op} {node.label!r}")
            read = tuple(current.get(name, name) for name in node.inputs)
            node = node.map_bodies(lambda body: self.resolve(body, current))
            written = tuple(name and writes[name].popleft() for name in node.outputs)
            current.update((old, new) for old, new in zip(node.outputs, written, strict=True) if old)
            nodes.append(replace(node, inputs=read, outputs=written))

        def port_now(port: Port) -> Port:
            return replace(port, name=current.get(port.name, port.name))

        return Graph(
            tuple(nodes),
            tuple(replace(port, name=declared[name]) for name, port in inputs.items()),
            tuple(map(port_now, graph.outputs)),
            {declared[name]: tensor for name, tensor in graph.constants.items()},
            {port.name: port for port in map(port_now, graph.hints.values())},
            graph.header,
        )

    def _names_for_writes(self, graph: Graph, current: MutableMapping[str, str]) -> dict[str, collections.deque[str]]:
        counts = collections.Counter(name for node in graph.nodes for name in node.outputs if name)
        outputs = set(graph.output_names)
        writes = {}
        for name, count in counts.items():
            names = [self._claim(name) for _ in range(count)]
            # An output means the last write, and must keep its name.
            writes[name] = collections.deque(names[::-1] if name in outputs else names)
            if count > 1 or name in current:
                self.rewritten.append(name)
            else:
                current[name] = names[0]  # Its one write counts wherever it stands, as the nodes may be unsorted.
        _require_each_write_read(graph, {name for name, count in counts.items() if count > 1})
        return writes


def _require_each_write_read(graph: Graph, repeated: set[str]) -> None:
    """File order settles which write a reader means only if no write is overwritten unread."""

    def meaning(node: Node) -> object:
        inputs = [graph.constants[name].key if name in graph.constants else name for name in node.inputs]
        return node.kind, inputs, node.attrs_key

    unread: dict[str, Node] = {}
    overwritten: set[str] = set()
    for node in graph.nodes if repeated else ():
        for name in repeated.intersection(node.reads):
            if name in overwritten:
                raise _two_writers(graph, name, f"{node.op} {node.label!r}")
            unread.pop(name, None)
        for name in repeated.intersection(node.outputs):
            if name in unread and meaning(unread[name]) != meaning(node):
                overwritten.add(name)
            unread[name] = node
    for name in overwritten.intersection(graph.output_names):
        raise _two_writers(graph, name, "the graph output")


def _two_writers(graph: Graph, name: str, reader: str) -> Exception:
    writers = [f"the result of {node.op} {node.label!r}" for node in graph.nodes if name in node.outputs]
    return ambiguous(f"Several nodes write {name!r}, so {reader} could mean each", writers[0], writers[-1])


def _sorted(graph: Graph, moved: list[str]) -> Graph:
    producers = {name: index for index, node in enumerate(graph.nodes) for name in node.outputs if name}
    needs = [[producers[name] for name in node.reads if name in producers] for node in graph.nodes]
    if all(needed < index for index, before in enumerate(needs) for needed in before):
        return graph
    order: list[int] = []
    state = [0] * len(needs)  # 1 while waiting for its inputs, 2 once placed
    for root in range(len(needs)):
        path = [(root, iter(needs[root]))] if not state[root] else []
        while path:
            index, pending = path[-1]
            state[index] = 1
            needed = next((each for each in pending if state[each] != 2), None)
            if needed is None:
                state[index] = 2
                order.append(path.pop()[0])
            elif state[needed]:
                cycle = [graph.nodes[each].label for each, _ in path[[each for each, _ in path].index(needed) :]]
                raise InputError(f"The graph has a cycle through {some(cycle)}. Correct the tool that edited it.")
            else:
                moved.append(graph.nodes[needed].label)
                path.append((needed, iter(needs[needed])))
    return graph.with_nodes([graph.nodes[index] for index in order])


def _with_unique_node_names(graph: Graph, renamed: list[str]) -> Graph:
    names = [node.name for node in graph.nodes if node.name]
    if len(names) == len(set(names)):
        return graph
    namer = Namer(names)
    seen = set()
    nodes = []
    for node in graph.nodes:
        if node.name and node.name in seen:
            renamed.append(node.name)
            node = replace(node, name=namer.fresh(node.name))
        seen.add(node.name)
        nodes.append(node)
    return graph.with_nodes(nodes)
