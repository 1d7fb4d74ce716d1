"""Measure, rewrite what would overflow or vanish, and keep in float32 what cannot be helped."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from dataclasses import replace

from onnxfix._check.tolerance import Tolerance
from onnxfix._float16.lockstep import Bench, Measurement
from onnxfix._float16.ranges import WHOLE_RTOL
from onnxfix._graph import dtypes
from onnxfix._graph.ir import Model
from onnxfix._pipeline.contract import Context, Outcome
from onnxfix._targets.objections import Problem

from . import NEAR_TIES
from .epsilons import rewrite_epsilons
from .exponentials import rewrite_exponentials
from .findings import Findings, with_layer_names
from .indices import rewrite_steps
from .keeping import Kept, Search
from .masks import rewrite_masks
from .mending import Mender
from .mixed import convert_where_safe
from .norms import rewrite_norms, tensors_of
from .rescaling import rewrite_scales

# Up to here, an error that no few nodes are to blame for is the plain cost of float16's three digits.
_PLAIN_ROUNDING = 0.1


def prepared(model: Model, context: Context, runs_in_half: bool) -> Outcome | None:
    options = context.options
    if not (feeds := context.feeds(model)):
        return None
    is_all_in_half = context.target.computes_in == dtypes.FLOAT16
    counts_ties = is_all_in_half and NEAR_TIES not in context.skipped
    bench = Bench(feeds, _tolerance(context), options.time_limit, counts_ties)
    mender = Mender(model, context, bench)
    mender.apply(rewrite_masks(mender.scene))
    if runs_in_half:
        _rewrite_ranges(mender, context)
    if is_all_in_half and (not options.to_fp16 or _is_spoilt(mender.measured)):
        return _all_in_half(mender, context, bench)
    if options.to_fp16:
        return convert_where_safe(mender, context, bench)
    return _with_kept_layers(mender, context, bench)


def _tolerance(context: Context) -> Tolerance:
    """With --fp16 the file stays float32, so a strict --rtol is meant for that."""
    options = context.options
    if options.to_fp16 or (options.rtol or 0) > WHOLE_RTOL:
        return Tolerance(WHOLE_RTOL if options.rtol is None else options.rtol, options.atol)
    return Tolerance(WHOLE_RTOL)


def _rewrite_ranges(mender: Mender, context: Context) -> None:
    """The later rewrites see the ranges that the earlier ones leave."""
    scene = mender.scene
    norms = rewrite_norms(scene, tensors_of(context.original))
    mender.apply([*norms, *rewrite_exponentials(scene), *rewrite_steps(scene)])
    mender.apply(rewrite_epsilons(mender.scene))
    mender.apply(rewrite_scales(mender.scene, with_faint=False))
    if mender.measured.faults:
        mender.apply(rewrite_scales(mender.scene, with_faint=True))


def _is_spoilt(measured: Measurement) -> bool:
    return measured.error > _PLAIN_ROUNDING and not measured.obstacle


def _with_kept_layers(mender: Mender, context: Context, bench: Bench) -> Outcome:
    search = Search(mender.scene, bench, mender.measured)
    search.keep_by_range()
    before = search.measured
    if _is_spoilt(before):
        search.keep_by_error(math.inf)
    else:
        # Layers that barely bring the error under the tolerance are not to blame for it.
        search.keep_by_error(search.few_nodes, at_most=before.error / 2)
    model, layers = with_layer_names(mender.scene.model, search.kept.nodes)
    blockers = _blockers(search.kept, search.measured, context) if _is_spoilt(search.measured) else ()
    return Findings(mender, context, search.kept, search.measured, layers).outcome(model, blockers)


def _all_in_half(mender: Mender, context: Context, bench: Bench) -> Outcome:
    """The target can keep nothing in float32, so what cannot be rewritten is a blocker if it spoils the results."""
    search = Search(mender.scene, bench, mender.measured)
    search.keep_by_range()
    blockers: tuple[Problem, ...] = ()
    if _is_spoilt(mender.measured):
        search.keep_by_error(search.few_nodes)
        blockers = _blockers(search.kept, mender.measured, context)
    else:
        blockers = tuple(_near_ties(mender, bench))
    findings = Findings(mender, context, Kept({}, search.kept.hazards), mender.measured, {})
    return findings.outcome(mender.scene.model, blockers)


def _blockers(needed: Kept, measured: Measurement, context: Context) -> tuple[Problem, ...]:
    advice = "Cut the model there with --cut-at, and run the rest in float32."
    if context.options.input_data is None:
        advice += " If real inputs keep it in range, pass them with --input-data."
    found = [Problem.at(hazard.node, f"in float16, {hazard.why}", advice) for hazard in needed.hazards]
    fault = next(iter(measured.faults.values()))
    return tuple(found) or (Problem.of_file("float16", f"float16 has too few digits for this model: {fault}"),)


def _near_ties(mender: Mender, bench: Bench) -> Iterator[Problem]:
    """The decisions that rounding often tips, where that spoils the outputs. Each operator's are tried together."""
    model = mender.scene.model
    by_operator = collections.defaultdict(list)
    for node in model.graph.all_nodes():
        if node.result in mender.measured.often_tipped:
            by_operator[node.op].append(node)
    for nodes in by_operator.values():
        if _is_spoilt(replace(bench, tipping=frozenset(node.result for node in nodes)).measure(model)):
            why = "in float16, near ties often fall the other way here, and that changes the outputs"
            yield from (Problem.at(node, why, f"To accept that, pass --skip {NEAR_TIES}.") for node in nodes)
