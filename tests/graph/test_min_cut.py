"""The minimum cut, against trying every split."""

import itertools
import math
import random

import pytest

from onnxfix._graph.ir import Node
from onnxfix._graph.min_cut import rest_of_min_cut


@pytest.mark.parametrize("seed", range(40))
def test_no_split_is_cheaper_or_leaves_less_to_the_rest(seed):
    rng = random.Random(seed)
    nodes = [Node("Sum", ("x",), ("t0",), {}, 13)]
    for index in range(1, 9):
        reads = {f"t{rng.randrange(index)}" for _ in range(rng.randint(1, 3))}
        nodes.append(Node("Sum", tuple(sorted(reads)), (f"t{index}",), {}, 13))
    prices = {node.result: rng.choice([0, 1, 1, 1, math.inf]) for node in nodes}

    def price(rest):
        written = {node.result for node in rest}
        if any(written.intersection(node.inputs) for node in nodes if node not in rest):
            return math.inf
        return sum(prices[name] for name in {name for node in rest for name in node.inputs} - written)

    splits = [{*some, nodes[-1]} for count in range(7) for some in itertools.combinations(nodes[2:-1], count)]
    best = min(splits, key=lambda rest: (price(rest), len(rest)))
    assert rest_of_min_cut(nodes, nodes[:2], nodes[-1:], prices) == (best if price(best) < math.inf else None)
