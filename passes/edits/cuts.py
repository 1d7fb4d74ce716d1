"""--cut-at and --start-at: give the model other ends."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Sequence
from dataclasses import replace

from onnxfix._toolkit.graph import Fact, Graph, Model, Port, between, facts_of, schemas
from onnxfix._toolkit.passes import EditContext, Edited, Excerpt, InputError, counted, first_few


def cut(model: Model, context: EditContext) -> Edited | None:
    options = context.options
    if not options.cut_at and not options.start_at:
        return None
    for flag, names in (("--cut-at", options.cut_at), ("--start-at", options.start_at)):
        for name in names:
            _require_tensor(model.graph, flag, name)
    ports = _ports(model, [*options.start_at, *options.cut_at], context)
    starts = [ports[name] for name in options.start_at]
    ends = [ports[name] for name in options.cut_at]
    last_outputs = _outputs_after(model.graph, options.start_at)
    if not ends and not last_outputs:
        raise InputError("No output comes after the tensors in --start-at.")
    kept = between(model, starts, ends or last_outputs)
    if unused := [name for name in options.start_at if name not in kept.graph.input_names]:
        raise InputError(f"--start-at names {unused[0]!r}, but none of the outputs is computed from it.")
    warnings = []
    if needed := [name for name in kept.graph.input_names if starts and name not in options.start_at]:
        warnings.append(f"Besides the tensors in --start-at, the model still needs the input {_listed(needed)}.")
    rest = None
    if options.rest is not None:
        rest = between(model, [*ends, *starts], last_outputs)
        if drawn := _drawn_twice(kept, rest):
            ends = [*kept.graph.outputs, *_ports(model, drawn, context).values()]
            kept = between(model, starts, ends)
            rest = between(model, [*ends, *starts], last_outputs)
        warnings += _repeated_work(kept, rest)
        kept = _with_inputs_of(rest, kept, model)
    summary = _summary(model, kept, options.start_at, options.cut_at)
    # An old output that is constant is still removed by default.
    constant = {name for name in model.graph.output_names if facts_of(model)[name].tensor}
    return Edited(kept, summary, Excerpt(rest), tuple(warnings), frozenset(ports.keys() - constant))


def _listed(names: Sequence[str]) -> str:
    return first_few([repr(name) for name in names])


def _summary(before: Model, after: Model, starts: Sequence[str], ends: Sequence[str]) -> str:
    places = []
    if starts:
        places.append(f"starts at {first_few(starts)}")
    if ends:
        places.append(f"ends at {first_few(ends)}")
    return f"{'; '.join(places)}; kept {len(after.graph.nodes):,} of {counted(len(before.graph.nodes), 'node')}"


def _require_tensor(graph: Graph, flag: str, name: str) -> None:
    choices = [*graph.input_names, *(output for node in graph.nodes for output in node.outputs if output)]
    if name in choices or (flag == "--cut-at" and name in graph.output_names):
        return
    if name in graph.constants:
        raise InputError(f"{flag} names {name!r}, which is a constant. Choose a tensor that a node computes.")
    for node in graph.nodes:
        results = _listed([output for output in node.outputs if output])
        if name and node.name == name:
            raise InputError(f"{flag} takes a tensor, and {name!r} is a node. Its result is {results}.")
        if any(name in inner.own_names for body in node.bodies.values() for inner in body.graphs()):
            raise InputError(
                f"{flag} names {name!r}, which is inside {node.op} {node.label!r}. "
                f"Cut before that node, or at its result {results}."
            )
    # An exporter's names are long, so a part of one counts as near too.
    containing = sorted((choice for choice in choices if name and name.lower() in choice.lower()), key=len)
    nearest = list(dict.fromkeys([*difflib.get_close_matches(name, choices, 3), *containing[:2]]))
    nearest = nearest or difflib.get_close_matches(name, choices, 3, cutoff=0)
    raise InputError(f"{flag}: there is no tensor {name!r}. The nearest names are {', '.join(map(repr, nearest))}.")


def _ports(model: Model, names: Sequence[str], context: EditContext) -> dict[str, Port]:
    """Declarations for the new ends. Where inference is at a loss, a run gives the type and the rank."""
    declared = {port.name: port for port in (*model.graph.inputs, *model.graph.outputs)}
    facts = {name: _best_known(model, name) for name in names if name not in declared}
    vague = [name for name, fact in facts.items() if not fact.container and (not fact.dtype or fact.shape is None)]
    if vague:
        facts.update(context.measure(model, vague))
    for name, fact in facts.items():
        if not fact.dtype and not fact.container:
            raise InputError(
                f"The type of {name!r} is not known, as it follows an operator that cannot be run here. "
                "Cut elsewhere, or declare it in the model's value_info."
            )
    return {name: declared.get(name) or Port(name, facts[name]) for name in names}


def _best_known(model: Model, name: str) -> Fact:
    """Inference does not believe the sizes that a file declares for a custom operator, but there are no others."""
    inferred = facts_of(model)[name].declaration()
    hint = model.graph.hints.get(name)
    if hint and hint.fact.rank == inferred.rank and not any(inferred.shape or ()):
        return Fact(inferred.dtype, hint.fact.shape, inferred.container)
    return inferred


def _outputs_after(graph: Graph, starts: Collection[str]) -> list[Port]:
    earlier = set(graph.index.walk_back(starts)) - graph.index.downstream(starts) | set(starts)
    return [port for port in graph.outputs if port.name not in earlier]


def _drawn_twice(kept: Model, rest: Model) -> list[str]:
    """The random tensors that both parts need. The first part has to hand them over."""
    drawn = []
    for node in rest.graph.nodes:
        inner = (each for body in node.bodies.values() for each in body.all_nodes())
        if any(map(schemas.is_random, (node, *inner))) and any(map(kept.graph.index.producer, node.outputs)):
            drawn += [name for name in node.outputs if name and rest.graph.index.is_read(name)]
    return drawn


def _repeated_work(kept: Model, rest: Model) -> list[str]:
    varying = kept.graph.index.downstream(kept.graph.input_names)
    inner = {node.result for node in kept.graph.nodes if node.result in varying}
    repeated = [node for node in rest.graph.nodes if node.result in inner]
    if not repeated:
        return []
    read = {name for node in rest.graph.nodes if node.result not in inner for name in node.reads}
    crossing = [name for node in repeated for name in node.outputs if name in read or name in rest.graph.output_names]
    return [
        f"The rest computes {counted(len(repeated), 'node')} of the first part again, since it also needs "
        f"{_listed(crossing)}. Add those to --cut-at to avoid that."
    ]


def _with_inputs_of(rest: Model, kept: Model, whole: Model) -> Model:
    """An input that only the rest reads stays an input, so that whoever feeds the first part has all there is."""
    missing = set(rest.graph.input_names) - {*kept.graph.input_names, *kept.graph.output_names}
    if not missing:
        return kept
    ports = {port.name: port for port in (*rest.graph.inputs, *kept.graph.inputs)}
    started = [name for name in kept.graph.input_names if name not in whole.graph.input_names]
    order = dict.fromkeys([*started, *whole.graph.input_names, *rest.graph.input_names])
    inputs = tuple(ports[name] for name in order if name in missing or name in kept.graph.input_names)
    return kept.with_graph(replace(kept.graph, inputs=inputs))
