"""Models that meet the planted faults of faulty_runtime.py, and the command that has those faults."""

import contextlib
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import numpy as np
import onnx
from helpers import ROOT, nodes, normal, parse

SHAPE = "float[2,4,6,6]"


@contextlib.contextmanager
def serving():
    """Gives the --runtime-command that has these faults."""
    with tempfile.TemporaryDirectory() as folder:  # The path of a socket must be short.
        address = f"{folder}/socket"
        words = [sys.executable, ROOT / "tests" / "support" / "faulty_runtime.py", address]
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
            assert server.stdout.readline() == "ready\n"
            client = [sys.executable, "-IS", str(ROOT / "tests" / "support" / "faulty_client.py"), address]
            try:
                yield lambda *faults: shlex.join([*client, ",".join(faults)])
            finally:
                server.kill()


@dataclass
class Planted:
    # Nodes from IN to OUT, both of SHAPE. Names that begin with T are made unique.
    text: str
    # The operators that shrink must find, and the start of the cure.
    culprits: str
    cure: str


LOOP = """OUT = Loop<body = body (int64 Ti, bool Tgo, float[2,4,6,6] Ts) => (bool Tnext, float[2,4,6,6] Tt) {
    Tnext = Identity(Tgo)  Ta = Neg(Ts)  Tb = Abs(Ta)  Tt = Tanh(Tb) }>(three, yes, IN)"""
BRANCH = """Tm = ReduceMean<keepdims = 0>(IN)  Tc = Less(Tm, thousand)  OUT = If<
    then_branch = t () => (float[2,4,6,6] Tu) { Ta = Sub(IN, half)  Tb = Elu(Ta)  Tu = Tanh(Tb) },
    else_branch = e () => (float[2,4,6,6] Tv) { Tv = Neg(IN) }>(Tc)"""
PLANTED = {
    "no-hardswish": Planted("OUT = HardSwish(IN)", "HardSwish", "hard-swish"),
    "no-reflect": Planted(
        'Tp = Pad<mode = "reflect">(IN, pads)  Tq = Pad(Tp, pads)  OUT = AveragePool<kernel_shape = [5, 5]>(Tq)',
        "Pad",
        "reflect-pad",
    ),
    "crashes-on-softplus": Planted("OUT = Softplus(IN)", "Softplus", "softplus"),
    "hangs-on-softsign": Planted("OUT = Softsign(IN)", "Softsign", "softsign"),
    "wrong-leaky-relu": Planted("Ta = Neg(IN)  OUT = LeakyRelu<alpha = 0.2>(Ta)", "LeakyRelu", "leaky-relu"),
    "needs-kernel-shape": Planted("OUT = Conv<pads = [1, 1, 1, 1]>(IN, kernel)", "Conv", "conv-with-kernel-shape"),
    "negative-axis": Planted(
        "Ta, Tb = Split<axis = 3>(IN)  OUT = Concat<axis = -1>(Tb, Ta)", "Concat", "positive-axes"
    ),
    "negative-index": Planted("OUT = Gather<axis = 1>(IN, backwards)", "Gather", "positive-axes"),
    "unequal-ranks": Planted("OUT = Div(IN, row)", "Div", "equal-ranks"),
    "rank-five": Planted(
        "Ta = Reshape(IN, five)  Tb = Softmax<axis = 4>(Ta)  OUT = Reshape(Tb, four)", "Softmax", "lower-rank"
    ),
    "new-sqrt": Planted("Ta = Exp(IN)  OUT = Sqrt(Ta)", "Sqrt", ""),
    "elu-in-if": Planted(BRANCH, "Elu", "elu"),
    "abs-in-loop": Planted(LOOP, "Abs", "abs"),
    "fused-pair": Planted("Ta = Sin(IN)  OUT = Cos(Ta)", "Sin Cos", "lower-rank"),
    "fused-triple": Planted(
        "Ta = Atan(IN)  Tb = Floor(Ta)  Tc = Sinh(Tb)  OUT = Add(Tc, IN)", "Atan Floor Sinh", "lower-rank"
    ),
}
CONSTANTS = {
    "half": 0.5,
    "thousand": 1000.0,
    "three": 3,
    "yes": True,
    "pads": [0, 0, 1, 1, 0, 0, 1, 1],
    "kernel": normal(4, 4, 3, 3) / 6,
    "backwards": [-1, -2, -3, -4],
    "row": [1.0, 2, 3, 4, 5, 6],
    "five": [2, 2, 2, 6, 6],
    "four": [2, 4, 6, 6],
}
HARMLESS = "Ta = Tanh(IN)  Tb = Mul(Ta, row)  Tc = Relu(Tb)  Td = Add(Tc, IN)  OUT = Tanh(Td)"


def chained(*texts, shape=SHAPE, opset=17, ir=8, **constants):
    """The pieces in a row, with harmless nodes around each. Each node is named after its operator and piece."""
    pieces = [piece for text in texts for piece in (HARMLESS, text)] + [HARMLESS]
    lines = []
    for index, piece in enumerate(pieces):
        words = piece.replace("IN", f"x{index}").replace("OUT", f"x{index + 1}")
        lines.append(re.sub(r"\bT([a-z]{1,4})\b(?![(<])", rf"t{index}_\1", words))
    text = f"g ({shape} x0) => ({shape} x{len(pieces)}) {{ {' '.join(lines)} }}"
    model = parse(text, opset, ir, **{name: value for name, value in (CONSTANTS | constants).items() if name in text})
    for node in nodes(model):
        node.name = f"{node.op_type.lower()}_of_{node.output[0]}"
    return model


def with_output(model, node, kind, **constants):
    """The model with one more output, `extra`."""
    more = parse(f"g ({SHAPE} x0) => ({kind} extra) {{ {node} }}", **constants).graph
    model.graph.node.extend(more.node)
    model.graph.initializer.extend(more.initializer)
    model.graph.output.extend(more.output)
    return model


def with_doubles():
    return chained("Ta = Cast<to = 11>(IN)  Tb = Mul(Ta, Ta)  OUT = Cast<to = 1>(Tb)")


OF_THE_FILE = {
    "opset-ceiling": (chained, "opsets above 14"),
    "ir-ceiling": (chained, "IR versions above 7"),
    "external-weights": (
        lambda: chained("Ta = MatMul(IN, wide)  OUT = MatMul(Ta, tall)", wide=normal(6, 800), tall=normal(800, 6) / 70),
        "external weights",
    ),
    "constant-output": (lambda: with_output(chained(), "", "float[2]", extra=[1.0, 2]), "constant outputs"),
    "int64-output": (lambda: with_output(chained(), "extra = ArgMax<axis = 1>(x0)", "int64[2,1,6,6]"), "int64 outputs"),
    "no-float64": (with_doubles, "float64 tensors"),
}


DET = "Ta = Det(IN)  Tb = Unsqueeze(Ta, ends)  Tc = Tanh(Tb)  OUT = Add(IN, Tc)"


def all_together():
    model = chained(*(each.text for each in PLANTED.values()))
    # A wrong number would fade away along so many Tanh nodes, so the end of each piece is an output too.
    ends = [f"x{2 * index + 2}" for index in range(len(PLANTED))]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(end, 1, [2, 4, 6, 6]) for end in ends)
    return model


def among_a_thousand(name):
    rng = np.random.default_rng(0)
    gains = {f"gain{index}x": float(rng.uniform(0.99, 1.01)) for index in range(1000)}
    steps = [f"s{index + 1} = {rng.choice(['Mul', 'Div'])}(s{index}, gain{index}x)" for index in range(1000)]
    steps[637] = re.sub(r"\bT([a-c])\b", r"t\1", PLANTED[name].text).replace("IN", "s637").replace("OUT", "s638")
    return parse(f"g ({SHAPE} s0) => ({SHAPE} s1000) {{ {' '.join(steps)} }}", half=0.5, **gains)
