"""Measure, rewrite what would overflow or vanish, and keep in float32 what cannot be helped."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from dataclasses import replace

from onnxfix._toolkit.graph import Model, Node, dtypes
from onnxfix._toolkit.numbers import MASK_SHARE, WHOLE_RTOL, Tolerance
from onnxfix._toolkit.passes import Context, Outcome
from onnxfix._toolkit.simulator import Extremes, Measurement, Simulator, Stated
from onnxfix._toolkit.targets import Problem

from . import NEAR_TIES
from .epsilons import rewrite_epsilons
from .exponentials import rewrite_exponentials
from .findings import Findings
from .hazards import Hazard, HazardKind
from .indices import rewrite_steps
from .keeping import Float32Search, Kept
from .layers import as_single_layers, with_layer_names
from .masks import rewrite_masks
from .mitigating import Mitigator
from .mixed import convert_where_safe
from .norms import rewrite_norms, tensors_of
from .rescaling import rewrite_scales

# Up to here an error may be the plain cost of float16's three digits. Beyond it, something broke.
_PLAIN_ROUNDING = 0.1
# Which steps tip is chance, so the error varies about threefold between inputs that are alike.
_MORE_DRAWS = 7


def prepared(model: Model, context: Context, runs_in_half: bool) -> Outcome | None:
    options = context.options
    if not (feeds := context.feeds(model)):
        return None
    is_all_in_half = context.target.computes_in == dtypes.FLOAT16
    counts_ties = is_all_in_half and NEAR_TIES not in context.skipped
    simulator = Simulator(feeds, _tolerance(context), options.time_limit, counts_ties)
    extremes = Extremes(model, simulator, _stated(model, context))
    # A converted file has to pass its own check, which takes each sample alone.
    redrawn = None if options.to_fp16 or options.input_data is not None else extremes.redrawn
    simulator = replace(simulator, feeds=[*feeds, *extremes.typical()], redrawn=redrawn)
    mitigator = Mitigator(model, context, simulator, extremes)
    mitigator.apply(rewrite_masks(mitigator.analysis))
    if runs_in_half:
        _rewrite_ranges(mitigator, context)
    if is_all_in_half:
        outcome = _all_in_half(mitigator, context, simulator)
        if outcome.blockers or not options.to_fp16:
            return outcome
    if options.to_fp16:
        return convert_where_safe(mitigator, context, simulator)
    return _with_kept_layers(mitigator, context, simulator)


def _stated(model: Model, context: Context) -> Stated:
    real = [context.samples.name(name) for name in context.real_inputs]
    if context.options.input_data is not None and not real:
        # The data is for the model before a cut, and reaches these inputs through it.
        real = list(model.graph.input_names)
    largest = {context.samples.name(name): tuple(ends[1]) for name, ends in context.ranges.items()}
    return Stated(real, context.value_ranges, largest)


def _tolerance(context: Context) -> Tolerance:
    """With --fp16 the file stays float32, so a strict --rtol is meant for that."""
    options = context.options
    if options.to_fp16 or (options.rtol or 0) > WHOLE_RTOL:
        return Tolerance(WHOLE_RTOL if options.rtol is None else options.rtol, options.atol, overall=True)
    return Tolerance(WHOLE_RTOL, overall=True)


def _rewrite_ranges(mitigator: Mitigator, context: Context) -> None:
    """The later rewrites see the ranges that the earlier ones leave."""
    analysis = mitigator.analysis
    norms = rewrite_norms(analysis, tensors_of(context.original))
    mitigator.apply([*norms, *rewrite_exponentials(analysis), *rewrite_steps(analysis)])
    mitigator.apply(rewrite_epsilons(mitigator.analysis))
    mitigator.apply(rewrite_scales(mitigator.analysis, with_faint=False))
    if mitigator.measured.faults:
        mitigator.apply(rewrite_scales(mitigator.analysis, with_faint=True))


def _is_spoilt(measured: Measurement) -> bool:
    return measured.error > _PLAIN_ROUNDING and not measured.obstacle


def _with_kept_layers(mitigator: Mitigator, context: Context, simulator: Simulator) -> Outcome:
    search = Float32Search(mitigator.analysis, simulator, mitigator.measured)
    search.keep_by_range()
    if not mitigator.measured.obstacle:
        search.keep_unmeasured()
    if _is_spoilt(search.measured):
        search.keep_by_error(math.inf)
    search.keep_until_met()
    model, layers = with_layer_names(*as_single_layers(mitigator.analysis.model, search.kept.nodes, context))
    blockers = _blockers(search.kept.hazards, search.measured, context) if search.measured.faults else ()
    return Findings(mitigator, context, search.kept, search.measured, layers).outcome(model, blockers)


def _all_in_half(mitigator: Mitigator, context: Context, simulator: Simulator) -> Outcome:
    """The target can keep nothing in float32, so what cannot be rewritten is a blocker if it shows in the results."""
    search = Float32Search(mitigator.analysis, simulator, mitigator.measured)
    search.keep_by_range()
    measured = mitigator.measured
    if measured.faults:
        search.keep_by_error(search.few_nodes)
        blockers = _blockers(search.kept.hazards, measured, context)
    elif search.kept.hazards and _is_spoilt(far := mitigator.at_extremes.measure(mitigator.analysis.model)):
        measured = far
        beyond = [hazard for hazard in search.kept.hazards if hazard.kind is not HazardKind.EPSILON]
        blockers = _blockers(beyond, far, context, f"with {' and '.join(mitigator.assumptions)}, ")
    else:
        tipped = list(_with_ties_tipped(mitigator, simulator))
        blockers = tuple(_near_tie(node, run) for nodes, run in tipped if _is_spoilt(run) for node in nodes)
        blockers = blockers or _other_steps(mitigator, simulator)
        measured = replace(measured, changed_share=max((run.changed_share for _, run in tipped), default=0.0))
    findings = Findings(mitigator, context, Kept({}, search.kept.hazards), measured, {})
    return findings.outcome(mitigator.analysis.model, blockers)


def _blockers(hazards: list[Hazard], measured: Measurement, context: Context, when: str = "") -> tuple[Problem, ...]:
    ways = []
    if context.options.input_data is None:
        ways.append("If real inputs differ, pass some with --input-data, or state their range with --value-range.")
    if not _is_spoilt(measured):
        enough = math.ceil(measured.error * 110) / 100
        ways.append(f"The outputs move by {measured.error:.1%}; --rtol {enough:g} accepts that.")
    advice = " ".join(["Cut the model there with --cut-at, and run the rest in float32.", *ways])
    found = [Problem.at(hazard.node, f"in float16, {when}{hazard.why}", advice) for hazard in hazards]
    why = f"float16 has too few digits for this model: {when}{next(iter(measured.faults.values()))}"
    return tuple(found) or (replace(Problem.of_file("float16", why), advice=" ".join(ways)),)


def _with_ties_tipped(mitigator: Mitigator, simulator: Simulator) -> Iterator[tuple[list[Node], Measurement]]:
    """Each operator's decisions that rounding often tips, with a run in which it does."""
    model = mitigator.analysis.model
    strict = replace(simulator, tolerance=replace(simulator.tolerance, overall=False), redrawn=None)
    by_operator = collections.defaultdict(list)
    for node in model.graph.all_nodes():
        if node.result in mitigator.measured.often_tipped:
            by_operator[node.op].append(node)
    for nodes in by_operator.values():
        yield nodes, replace(strict, tipping=frozenset(node.result for node in nodes)).measure(model)


def _other_steps(mitigator: Mitigator, simulator: Simulator) -> tuple[Problem, ...]:
    """Quantizers have so many ties that some tip in every run, so the outputs must meet the tolerance with those."""
    model = mitigator.analysis.model
    tipped = mitigator.measured.often_tipped
    # A target without QuantizeLinear gets a Round in its place.
    steps = (node for node in model.graph.all_nodes() if "QuantizeLinear" in node.op or node.op == "Round")
    quantizers = frozenset(node.result for node in steps) & tipped
    if not quantizers:
        return ()
    if redrawn := simulator.redrawn:
        count = len(simulator.feeds)
        feeds = [*simulator.feeds, *(redrawn(0, seed + 1) for seed in range(_MORE_DRAWS))]
        simulator = replace(simulator, feeds=feeds, redrawn=lambda n, seed: redrawn(n if n < count else 0, seed))
    run = replace(simulator, tipping=quantizers).measure(model)
    if not run.faults:
        return ()
    why = f"in float16, some values are quantized to the next step, and the outputs move by {run.error:.1%}"
    advice = f"If the model's own quantization costs more, --rtol {math.ceil(run.error * 110) / 100:g} accepts that."
    return (Problem.of_file("float16", why, advice),)


def _near_tie(node: Node, tipped: Measurement) -> Problem:
    changed = f"{tipped.changed_share:.1%} of an output" if tipped.changed_share > MASK_SHARE else "the outputs"
    why = f"in float16, near ties often fall the other way here, and that changes {changed}"
    return Problem.at(node, why, f"To accept that, pass --skip {NEAR_TIES}.")
