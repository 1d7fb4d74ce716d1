"""A region's large weights are worked out once, and a rewrite that gets them wrong still fails."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest
from helpers import normal, parse

from onnxfix import VerificationError, apply_passes

TEXT = "g (float[n,1024] x) => (float[n,1024] y) { w = DequantizeLinear(q, scale)  y = MatMul(x, w) }"


@pytest.mark.parametrize("factor", [1, 1.01])
def test_weights_that_a_region_computes_are_checked(factor):
    model = parse(TEXT, q=(normal(1024, 1024) * 30).astype(np.int8), scale=0.01)

    def widen(graph):
        node, product = graph.nodes
        floats, weights = gs.Variable("floats", np.float32), gs.Variable("weights", np.float32)
        graph.layer(op="Cast", inputs=node.inputs[:1], outputs=[floats], attrs={"to": 1})
        graph.layer(op="Mul", inputs=[floats, np.array(0.01 * factor, np.float32)], outputs=[weights])
        product.inputs[1] = weights
        graph.cleanup().toposort()

    if factor == 1:
        assert apply_passes(model, passes=[widen]).model.graph.node[0].op_type == "Cast"
    else:
        with pytest.raises(VerificationError, match="widen changes the results"):
            apply_passes(model, passes=[widen])
