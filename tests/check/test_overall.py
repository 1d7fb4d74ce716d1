"""Float16 is judged over the whole output."""

import numpy as np
import pytest
from helpers import normal

from onnxfix._evaluate.tolerance import Tolerance
from onnxfix._graph import dtypes

IN_HALF = Tolerance().computed_in(dtypes.FLOAT16)
WANT = normal(50, 200)


def with_first(value):
    got = WANT.copy()
    got[0, 0] = value
    return got


def test_one_element_may_be_off_by_more_than_the_tolerance():
    got = with_first(WANT[0, 0] + 0.1)
    assert not IN_HALF.compare(WANT, got).exceeded
    assert Tolerance(2e-2).compare(WANT, got).exceeded
    assert Tolerance(2e-2, 2e-2, overall=True).compare(WANT, got).exceeded


@pytest.mark.parametrize("got", [with_first(np.nan), with_first(np.inf), with_first(1.5), WANT * 1.03, WANT + 0.03])
def test_faults_are_still_found(got):
    assert IN_HALF.compare(WANT, got).exceeded


@pytest.mark.parametrize(("lead", "is_wrong"), [(0.02, False), (0.6, True)])
def test_the_top_class_changes_only_at_a_near_tie(lead, is_wrong):
    want = normal(1, 10_000)
    want[0, :2] = 8, 8 - lead
    got = want.copy()
    got[0, :2] = 8 - lead, 8
    assert IN_HALF.compare(want, got).exceeded == is_wrong
