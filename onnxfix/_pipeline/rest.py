"""--rest: what a cut took off the end, as a model that onnxruntime runs on the first part's inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from onnxfix._check.diff import Diff
from onnxfix._evaluate.compare import UNINFORMATIVE
from onnxfix._evaluate.crashes import guarded
from onnxfix._evaluate.evaluator import CannotRun, Evaluator, Feed, RunFailed, has_plugins
from onnxfix._evaluate.verdict import FAILED, PASSED, Verdict, unchecked
from onnxfix._graph.edits import Namer, rename
from onnxfix._graph.facts import shapes_clash
from onnxfix._graph.ir import Model, Node, Port
from onnxfix._graph.tensor import Tensor
from onnxfix._pipeline.attempt import Attempt, tolerance_for
from onnxfix._pipeline.blockers import require_valid, trial
from onnxfix._pipeline.contract import built_in
from onnxfix._pipeline.edit_checks import Reference, check_against, require_evidence
from onnxfix._pipeline.edit_contract import Excerpt
from onnxfix._pipeline.options import Options
from onnxfix._pipeline.original import Original
from onnxfix._pipeline.runner import run_passes
from onnxfix._pipeline.selection import plan
from onnxfix._support.errors import InputError, VerificationError
from onnxfix._support.wording import first_few
from onnxfix._targets import catalogue

_RUNS_THE_REST = "onnxruntime"


@dataclass
class Rest:
    """What a cut took off the end, as a model of its own."""

    model: Model
    # The original's name for each of its outputs.
    origins: dict[str, str]
    warnings: list[str]
    # Raises unless each rewrite that onnxruntime needed passes the check of its region.
    check_rewrites: Callable[[], None]
    verdict: Verdict | None = None


def rest_of(original: Original, attempt: Attempt) -> Rest:
    """Where nothing had to be cut, the rest only hands the outputs on."""
    cut = original.cut
    relation = cut.edited.relation if cut else None
    if isinstance(relation, Excerpt) and relation.rest:
        tail = relation.rest
    else:
        graph = original.model.graph
        handing_on = replace(graph, nodes=(), inputs=graph.outputs, constants={}, hints={})
        tail = replace(original.model, graph=handing_on, listed_weights=())
    joined, origins = _joined_to(attempt, tail)
    options = Options(keep_io=True, allow_partial=True, allow_op=original.options.allow_op)
    unrepaired = Original(joined, options)
    target = catalogue.resolve(_RUNS_THE_REST)
    repaired, blockers = trial(unrepaired, target)
    require_valid(repaired.model)
    warnings = []
    if blockers:
        warnings.append(f"The rest will not load as it is: {first_few(list(dict.fromkeys(p.why for p in blockers)))}.")
    if cut and cut is not original.edits[-1]:
        warnings.append("The rest keeps the sizes of the original, so give it that many samples at a time.")

    def check_rewrites() -> None:
        if Diff(joined, repaired.model).regions:
            checked = run_passes(plan(built_in(), options), unrepaired.context(target), unrepaired.checker)
            if checked.undone:
                raise VerificationError(f"In the rest, {checked.undone[0]}")

    return Rest(repaired.model, origins, warnings, check_rewrites)


def _joined_to(attempt: Attempt, tail: Model) -> tuple[Model, dict[str, str]]:
    """The tail with its inputs in the first part's final names and types. Its outputs keep their names if they can."""
    first = attempt.model.graph
    samples = attempt.samples
    offered = {port.name: port for port in (*first.inputs, *first.outputs)}
    sources = {
        port.name: offered.get(samples.output_name(port.name)) or offered.get(samples.name(port.name))
        for port in tail.graph.inputs
    }
    taken = {source.name for source in sources.values() if source}
    namer = Namer([*taken, *(name for graph in tail.graph.graphs() for name in graph.own_names)])
    names = {name: namer.fresh(name) for graph in tail.graph.graphs() for name in graph.own_names if name in taken}
    inputs = []
    nodes = []
    constants = {}
    for port in tail.graph.inputs:
        source = sources[port.name]
        inner = names.get(port.name, port.name)
        if source is None and port.name not in samples.dropped:
            raise InputError(f"The rest needs the output {port.name!r}, which another option removes.")
        if source is None:
            constants[inner] = Tensor(samples.dropped[port.name])
            continue
        is_sharper = source.fact.static_shape is not None and not shapes_clash(source.fact.shape, port.fact.shape)
        inputs.append(source if is_sharper else Port(source.name, port.fact.with_dtype(source.fact.dtype)))
        if source.fact.dtype != port.fact.dtype:
            nodes.append(Node("Cast", (source.name,), (inner,), {"to": port.fact.dtype}, tail.opset))
        elif source.name == port.name or port.name not in tail.graph.output_names:
            names[port.name] = source.name
        else:
            nodes.append(Node("Identity", (source.name,), (inner,), {}, tail.opset))
    graph = rename(tail.graph, names)
    graph = replace(
        graph, nodes=(*nodes, *graph.nodes), inputs=tuple(inputs), constants={**graph.constants, **constants}
    )
    origins = dict(zip(graph.output_names, tail.graph.output_names, strict=True))
    return replace(tail, graph=graph, listed_weights=()), origins


def check_in_a_row(first: Model, second: Model, rest: Rest, original: Original, attempt: Attempt) -> Verdict:
    """`first` and `second` are the two models as they were saved."""
    verdict = _in_a_row(first, second, rest, original, attempt)
    uncut = original.cut.before if original.cut else original.model
    # Noise seldom holds a detection, and the rest is what finds them. Its own rewrites are then probed.
    if verdict.reason == UNINFORMATIVE:
        rest.check_rewrites()
        return Verdict(PASSED, "part by part, since the outputs were empty or all NaN")
    require_evidence(verdict, "The rest", first if has_plugins(first) else uncut)
    return verdict


def _in_a_row(first: Model, second: Model, rest: Rest, original: Original, attempt: Attempt) -> Verdict:
    known = original.uncut if original.cut else _as_reference(original)
    if known.obstacle:
        return unchecked(known.obstacle)
    seconds = original.options.time_limit
    tolerance = tolerance_for(original.options, attempt.caveats)
    feeds = [attempt.samples.feed(values, first) for values in known.samples]
    wanted = [{name: values[origin] for name, origin in rest.origins.items()} for values in known.samples]

    def fed(results: Sequence[Feed]) -> Verdict:
        samples = [{**want, **feed, **given} for want, feed, given in zip(wanted, feeds, results, strict=True)]
        return check_against(second, replace(known, samples=samples), tolerance, seconds)

    def by_itself(why: str) -> Verdict:
        names = original.model.graph.output_names
        alone = fed([{attempt.samples.output_name(name): values[name] for name in names} for values in known.samples])
        return replace(alone, reason=f"part by part, since {why}") if alone.state is PASSED else alone

    def run_first() -> list[Feed] | str:
        try:
            evaluator = Evaluator(first, seconds)
            return [evaluator.outputs(feed) for feed in feeds]
        except (CannotRun, RunFailed) as error:
            return str(error)

    if any(shapes_clash(getattr(feeds[0][port.name], "shape", None), port.fact.shape) for port in first.graph.inputs):
        return by_itself("the first part now has another batch than the rest")
    runs = guarded(run_first, "the first part")
    if isinstance(runs, str):
        return unchecked(runs)
    verdict = fed(runs)
    return by_itself("the rest magnifies the first part's rounding") if verdict.state is FAILED else verdict


def _as_reference(original: Original) -> Reference:
    baseline = original.checker.baseline
    if baseline.obstacle:
        return Reference(obstacle=baseline.obstacle)
    names = original.model.graph.output_names
    samples = [{**sample.feed, **dict(zip(names, sample.results, strict=True))} for sample in baseline.samples]
    return Reference(samples, baseline.evaluator)
