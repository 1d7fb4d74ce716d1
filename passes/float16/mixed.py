"""--to-fp16: choose the nodes that stay float32, and convert the others."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from onnxfix._toolkit.graph import Model, Node, dtypes
from onnxfix._toolkit.numbers import WHOLE_RTOL, CannotRun, Evaluator, RunFailed, guarded, verify
from onnxfix._toolkit.passes import Caveats, Context, Outcome, VerificationError
from onnxfix._toolkit.simulator import Simulator
from onnxfix._toolkit.targets import problems

from .analysis import RangeAnalysis
from .conversion import Conversion
from .findings import Findings
from .hazards import Hazard, HazardKind
from .indices import index_computations, index_hazard
from .keeping import Float32Search, Kept
from .layers import with_float32_pinned
from .mitigating import Mitigator
from .norms import find_norms, norm_hazard, tensors_of

_MOST_TIGHTENINGS = 3
# onnxruntime rounds in fewer places than the check does. That seldom triples the error.
_COMFORTABLE = 1 / 3


def convert_where_safe(mitigator: Mitigator, context: Context, simulator: Simulator) -> Outcome:
    model = mitigator.analysis.model
    if mitigator.measured.obstacle:
        raise VerificationError(f"--to-fp16 has to measure the model, and cannot: {mitigator.measured.obstacle}.")
    search = Float32Search(mitigator.analysis, simulator, mitigator.measured)
    _keep_by_form(mitigator, search.kept, context)
    search.keep_by_range()
    conversion = _meeting_tolerance(search, model)
    for _ in range(_MOST_TIGHTENINGS):
        compare = functools.partial(_differ, model, conversion.model, simulator)
        if not (_is_near_limit(search) and guarded(compare, "float16")):
            break
        search.tighten()
        conversion = _meeting_tolerance(search, model)
    layers = {result: node.label for result, node in search.kept.nodes.items()}
    findings = Findings(mitigator, context, search.kept, search.measured, layers, conversion.converted_count)
    outcome = with_float32_pinned(findings.outcome(conversion.model), context)
    return replace(outcome, caveats=Caveats(narrowed_to=frozenset({dtypes.FLOAT16}), retyped=True, rtol=WHOLE_RTOL))


def _keep_by_form(mitigator: Mitigator, kept: Kept, context: Context) -> None:
    """Other inputs than the measured ones go wrong here first, and float32 costs little in so few nodes."""
    analysis = mitigator.analysis
    if not context.options.fp16:
        users_tensors = tensors_of(context.original)
        for norm in find_norms(analysis):
            why = norm_hazard(norm, analysis, users_tensors)
            kept.add(Hazard(HazardKind.NORMALIZATION, norm.reduction, why) if why else None, norm.nodes)
    for computation in index_computations(analysis):
        kept.add(index_hazard(computation, analysis), computation)
    kept.add(None, (node for node in analysis.model.graph.all_nodes() if node.result not in mitigator.measured.reached))
    kept.add(None, _quantized(analysis))
    _keep_refused(analysis.model, kept, context)


def _quantized(analysis: RangeAnalysis) -> Iterator[Node]:
    """A runtime fuses these with their quantizers into integer kernels, which a Cast between them would prevent."""
    for node in analysis.model.graph.all_nodes():
        if node.kind == "DequantizeLinear":
            yield from analysis.readers(node.result)
        elif node.kind == "QuantizeLinear":
            yield from filter(None, [analysis.producer(node.inputs[0])])


def _keep_refused(model: Model, kept: Kept, context: Context) -> None:
    """Keep the nodes whose float16 form the target refuses or miscomputes."""
    nodes = {node.result: node for node in model.graph.all_nodes()}
    known = {problem.tensor for problem in problems(context.target, model, context.options.allow_op)}
    conversion = Conversion(model, kept.nodes)
    for problem in problems(context.target, conversion.model, context.options.allow_op):
        origin = conversion.origins.get(problem.tensor)
        if origin and origin not in known:
            kept.add(None, [nodes[origin]])


def _meeting_tolerance(search: Float32Search, model: Model) -> Conversion:
    search.keep_until_met()
    return Conversion(model, search.kept.nodes)


def _is_near_limit(search: Float32Search) -> bool:
    """Past a tipped tie, the outputs of two whole runs cannot be compared."""
    measured = search.measured
    return not measured.tie and measured.difference.error > _COMFORTABLE * measured.difference.tolerance


def _differ(model: Model, converted: Model, simulator: Simulator) -> bool:
    """Whether the converted file, as onnxruntime rounds it, is past the tolerance."""
    try:
        before = Evaluator(model, simulator.seconds)
        runs = [(feed, before.outputs(feed)) for feed in simulator.feeds]
    except (CannotRun, RunFailed):
        return False
    verdict = verify(converted, runs, simulator.tolerance, simulator.seconds)
    return bool(verdict.difference and verdict.difference.exceeded)
