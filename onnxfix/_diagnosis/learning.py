"""From a model that a runtime gets wrong to what is wrong with it, in a target's terms."""

from __future__ import annotations

from onnxfix._diagnosis.bisect import Bisector, Culprit
from onnxfix._diagnosis.curing import Curer, DryRepair, as_in
from onnxfix._diagnosis.file_faults import FileFault, FileProber
from onnxfix._diagnosis.learned import LearnedTarget
from onnxfix._diagnosis.observed import ObservedNode
from onnxfix._diagnosis.submodels import Submodel
from onnxfix._graph.inference import facts_of
from onnxfix._runtimes.candidate import Candidate
from onnxfix._runtimes.judging import Judge, Judgement
from onnxfix._runtimes.runtime import Symptom
from onnxfix._targets.target import Target

# After this many forms of an operator in a row have failed, the others are not tried.
_HOPELESS_FORMS = 4


def failing_part(judge: Judge, candidate: Candidate) -> Submodel:
    """The model with one example on which it fails, or with all where only their range does."""
    feeds = [example.feed for example in candidate.examples]
    for example in candidate.examples if len(feeds) > 1 else ():
        if judge.judge(Candidate(candidate.model, [example], candidate.tolerance)).symptom:
            return Submodel(candidate.model, [example.feed])
    return Submodel(candidate.model, feeds)


def _likely_failing_part(candidate: Candidate, judgement: Judgement) -> Submodel | None:
    """The same without a run, where the outputs tell the example, or the examples differ only in their values."""
    shapes = {repr([getattr(value, "shape", ()) for value in each.feed.values()]) for each in candidate.examples}
    if judgement.example is None and len(shapes) != 1:
        return None
    return Submodel(candidate.model, [candidate.examples[judgement.example or 0].feed])


class Learner:
    """Turns each failure of a runtime into settings or restrictions of its target."""

    def __init__(self, judge: Judge, target: Target, dry_repair: DryRepair, is_stored: bool) -> None:
        """What is stored will meet other models, which is worth more runs."""
        self._judge = judge
        self.prober = FileProber(judge)
        self._bisector = Bisector(judge, self.prober)
        self.learned = LearnedTarget(target, judge.runtime.title, self._bisector.passing)
        self._curer = Curer(self._bisector, self.learned, dry_repair, is_stored)
        self.file_faults: list[FileFault] = []
        # Those that have shown only once so far.
        self.doubted: list[FileFault] = []
        # The nodes that were last found at fault.
        self.culprit: Culprit | None = None
        self._whole: Submodel | None = None

    def learn(self, candidate: Candidate, judgement: Judgement) -> bool:
        """Find one fault, or all those of the file. Returns whether anything is new."""
        self._judge.activity = "finding the fault"
        self._whole = self.culprit = None
        model = candidate.model
        # Wrong numbers from a runtime that can compute are no objection to the stamps.
        if judgement.symptom is Symptom.WRONG and self._judge.computes_something:
            self.prober.presume_working(model)
        if ceiling := self.prober.fault_of_versions(model):
            return self._add(ceiling)
        if self.prober.gets_everything_wrong(model):
            return False
        if [fault for fault in self.prober.faults_of_interface(model) if self._add(fault)]:
            return True
        if not candidate.examples:
            return False
        whole = self._whole = self._locate(candidate, judgement)
        if self.culprit is None:
            hints = self.prober.fault_of_hints(whole, judgement)
            return hints is not None and self._add(hints)
        return self._study(self.culprit, whole)

    def _locate(self, candidate: Candidate, judgement: Judgement) -> Submodel:
        """Sets the culprit, and gives the model with the examples on which it was looked for."""
        whole = _likely_failing_part(candidate, judgement)
        self.culprit = self._bisector.locate(whole, judgement) if whole else None
        if whole and (self.culprit or len(candidate.examples) == 1):
            return whole
        if whole:
            self._bisector.cleared.clear()
        whole = failing_part(self._judge, candidate)
        self.culprit = self._bisector.locate(whole, judgement)
        return whole

    def _add(self, fault: FileFault) -> bool:
        if any(known.what == fault.what for known in self.file_faults):
            return False
        self.file_faults.append(fault)
        self.doubted.append(fault)
        self.learned.add_settings(fault.settings)
        return True

    def settle_doubts(self) -> None:
        """Have each fault of the file show again. That is cheapest just after a right run."""
        while self.doubted:
            self._bisector.require_again(self.doubted[0].part, self.doubted[0].judgement)
            del self.doubted[0]

    def _study(self, culprit: Culprit, whole: Submodel) -> bool:
        self._bisector.faults_found += 1
        facts = facts_of(culprit.part.model)
        node = culprit.observed.node
        for dtype in dict.fromkeys(facts[name].dtype for name in (*node.inputs, *node.outputs)):
            if (missing := self.prober.fault_of_type(dtype)) and self._add(missing):
                return True
        in_whole = as_in(whole.model, culprit)
        if in_whole and self.learned.is_known()(in_whole[0]):
            return False
        self._judge.activity = f"looking for another form of {node.op}"
        fault = self._curer.study(culprit, in_whole)
        descriptions = self.learned.descriptions(fault)
        alike = [each.node for each in _observed_nodes(whole) if any(one.fits(each) for one in descriptions)]
        fault.nodes = list({each.result: each for each in (*culprit.nodes, *alike)}.values())
        return True

    def learn_the_rest(self) -> bool:
        """For a model that will be refused: clear the nodes that are blamed wrongly, and find the other faults.

        Returns whether the learned restrictions changed.
        """
        if self._whole is None:
            return False
        before = self.learned.rows()
        self._clear_the_innocent(self._whole)
        if self.learned.rows() != before:
            return True
        while True:
            self._judge.activity = "finding the other faults"
            culprit = self._bisector.locate(self._whole, None, self.learned.is_known())
            if culprit is None or not self._study(culprit, self._whole):
                return self.learned.rows() != before

    def _clear_the_innocent(self, whole: Submodel) -> None:
        """A restriction is wider than what was seen to fail, so try the other forms that it covers."""
        self._judge.activity = "trying similar nodes"
        faulty = self._bisector.faulty(whole)
        for fault in self.learned.faults:
            failures = 0
            for observed in _observed_nodes(whole):
                descriptions = self.learned.descriptions(fault) if observed.node.kind == fault.kind else ()
                if failures == _HOPELESS_FORMS or not any(each.fits(observed) for each in descriptions):
                    continue
                is_seen = any(observed.has_all(each.traits) for each in fault.failing)
                if is_seen or fault.failing[0].fed_by or observed.node not in faulty.graph.nodes:
                    continue
                if self._bisector.attempt(faulty.part(faulty.with_context([observed.node], 0))):
                    fault.failing.append(observed)
                    failures += 1
                else:
                    failures = 0
                    fault.nodes = [node for node in fault.nodes if node.result != observed.node.result]


def _observed_nodes(whole: Submodel) -> list[ObservedNode]:
    return [ObservedNode(whole.model, node) for node in whole.model.graph.all_nodes()]
