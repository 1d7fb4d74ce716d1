"""What still stands between a finished model and its target. This asks the target afresh, whatever the passes said."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnx import checker

from onnxfix._files.save import exceeds_one_file
from onnxfix._graph import dtypes, schemas
from onnxfix._graph.edits import map_nodes
from onnxfix._graph.facts import Fact
from onnxfix._graph.ir import Model, Node, Port
from onnxfix._graph.writing import write_skeleton
from onnxfix._pipeline.attempt import Attempt
from onnxfix._pipeline.contract import Context, built_in
from onnxfix._pipeline.original import Original
from onnxfix._pipeline.runner import run_passes
from onnxfix._pipeline.selection import Planned, plan
from onnxfix._support.errors import UnsupportedError, brief
from onnxfix._targets.objections import Problem, model_problems, problems
from onnxfix._targets.target import Target

_UNLISTED_DOMAIN = "unlisted"

# What the passes did, and the blockers that they left.
Trial = tuple[Attempt, list[Problem]]


def dry_run(planned: Sequence[Planned], context: Context) -> Trial:
    """The passes without their checks, and the blockers that they leave."""
    attempt = run_passes(planned, context, None)
    return attempt, remaining_blockers(attempt, context)


def trial(original: Original, target: Target) -> Trial:
    """A dry run of the passes that the original's options select."""
    return dry_run(plan(built_in(), original.options), original.context(target))


def checked_trial(original: Original, target: Target) -> list[Problem]:
    """The blockers that remain when a rewrite that fails its check is undone."""
    context = original.context(target)
    return remaining_blockers(run_passes(plan(built_in(), original.options), context, original.checker), context)


def remaining_blockers(attempt: Attempt, context: Context) -> list[Problem]:
    """A blocked node goes by the names that the original has for it."""
    target = context.target
    model = attempt.model
    if attempt.blockers and not context.options.allow_partial:
        # The passes have said why for each node, and those nodes may have held the whole model in its old opset.
        surveyed = [problem for problem in model_problems(target, model) if problem.topic != "opset"]
    else:
        surveyed = list(problems(target, model, context.options.allow_op))
    origin = {new: old for old, new in attempt.samples.renamed.items()}
    surveyed = [replace(problem, tensor=origin.get(problem.tensor, problem.tensor)) for problem in surveyed]
    explained = {problem.tensor for problem in attempt.blockers if problem.tensor}
    found = [*attempt.blockers, *(problem for problem in surveyed if problem.tensor not in explained)]
    if not found and context.options.opset not in (None, model.opset):
        found.append(Problem.of_file("opset", f"the conversion to opset {context.options.opset} failed its check"))
    if exceeds_one_file(model) and not target.external_data and not model.external_data:
        why = f"the weights do not fit one file, and {target.title} reads no external data"
        found.append(Problem.of_file("external data", why))
    return list(dict.fromkeys(found))


def require_valid(model: Model) -> None:
    """ONNX's checker, without its shape inference, which refuses models that run."""
    graph = replace(
        map_nodes(model.graph, _checkable),
        inputs=tuple(map(_with_some_rank, model.graph.inputs)),
        outputs=tuple(map(_with_some_rank, model.graph.outputs)),
    )
    proto, _ = write_skeleton(replace(model, graph=graph, domains={**model.domains, _UNLISTED_DOMAIN: 1}))
    try:
        checker.check_model(proto)
    except checker.ValidationError as error:
        raise UnsupportedError(
            f"The model is not valid ONNX, and onnxfix has no repair for this: {brief(error)}"
        ) from None


def _with_some_rank(port: Port) -> Port:
    """The checker wants a rank that the model itself may not know."""
    if port.fact.container or port.fact.shape is not None:
        return port
    return Port(port.name, Fact(port.fact.dtype or dtypes.FLOAT, ()))


def _checkable(node: Node) -> Node:
    """Plugins and onnxruntime's own operators sit in the standard domain, where the checker knows none of them."""
    if node.domain or (schemas.of(node) and node.op != "GroupNormalization"):
        return node
    return replace(node, domain=_UNLISTED_DOMAIN)
