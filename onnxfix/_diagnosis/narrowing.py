"""Before a restriction is stored, try the forms of its operator that it would ban and that nobody has seen fail."""

from __future__ import annotations

from collections.abc import Sequence

from onnxfix._diagnosis.bisect import Bisector
from onnxfix._diagnosis.learned import LearnedTarget, NodeFault
from onnxfix._diagnosis.measure import probes
from onnxfix._diagnosis.measure.probe_models import ProbeModel, prepare, side_by_side
from onnxfix._diagnosis.observed import ObservedNode
from onnxfix._diagnosis.submodels import Submodel
from onnxfix._graph.op_classes import CONTROL_FLOW
from onnxfix._targets.objections import problems

_RUNS = 4
# So many forms go side by side into one model.
_GROUP = 8


def narrow(fault: NodeFault, bisector: Bisector, learned: LearnedTarget) -> None:
    """Each form that works is one more that the restriction must spare. The most ordinary is tried first, alone."""
    if fault.kind not in probes.operators() or fault.kind in CONTROL_FLOW or fault.failing[0].fed_by:
        return
    target = learned.base()
    forms = [probe for probe in probes.probes_of(fault.kind, [fault.failing[0].node.opset]) if not probe.is_edge]
    trials = {
        trial: ObservedNode(trial.model, trial.subject.node)
        for trial in prepare(forms, target)
        if not any(problems(target, trial.model))
    }
    size = 1
    for _ in range(_RUNS):
        descriptions = learned.descriptions(fault)
        banned = [trial for trial, observed in trials.items() if any(each.fits(observed) for each in descriptions)]
        group = banned[:size]
        if not group:
            return
        if not _fails(group, bisector):
            size = _GROUP
            trials = {trial: observed for trial, observed in trials.items() if trial not in group}
        elif len(group) > 1:
            size = len(group) // 2
        else:
            fault.failing.append(trials[group[0]])
            return


def _fails(group: Sequence[ProbeModel], bisector: Bisector) -> bool:
    model, feed = side_by_side(group)
    return bisector.attempt(Submodel(model, [feed])) is not None
