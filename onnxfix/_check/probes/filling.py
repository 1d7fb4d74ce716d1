"""Inputs with elements, for a region that the samples reach only with empty ones, as behind a threshold."""

from __future__ import annotations

import numpy as np

from onnxfix._check.origins import origins_of
from onnxfix._check.probes import edge_values
from onnxfix._check.probes.comparison import Agreement, RegionComparison
from onnxfix._check.probes.copies import Copies
from onnxfix._check.probes.probe import Probe, ProbeKind
from onnxfix._evaluate.evaluator import Feed

# Indices count up along the new axis, so the shorter lengths are for small tables.
_LENGTHS = (5, 2, 1)


def filled(comparison: RegionComparison, feeds: list[Feed]) -> list[Feed]:
    """One feed that the old nodes take, or none. The axes that grow are those whose length the values decide."""
    trial = comparison.trial
    if all(getattr(value, "size", 1) for value in feeds[0].values()) and not trial.measures:
        return []
    empty = [axis for axis in trial.dynamic_axes(feeds) if not any(axis.observed)]
    origins = origins_of(trial.diff.before)
    empty = [axis for axis in empty if axis.is_named or axis.tensor in origins.sized_by_values]
    copies = Copies(trial, feeds[0], comparison.seconds)
    rng = np.random.default_rng(0)
    for length in _LENGTHS if empty else ():
        if (resized := copies.resized(dict.fromkeys(empty, length))) is None:
            continue
        feed = dict(edge_values.with_noise(resized, trial.domains, rng))
        for axis in empty:
            domain = trial.domains.get(axis.holder)
            if domain and domain.is_setting:
                shape = feed[axis.holder].shape
                counting = np.indices(shape)[axis.index]
                feed[axis.holder] = domain.fitted(np.indices(shape).sum(0) if domain.is_float else counting)
        if comparison.judge(Probe(ProbeKind.NOISE, feed)).result is not Agreement.LEFT_OUT:
            return [feed]
    return []
