"""Ways to make and judge models that use nothing of onnxfix's own checking."""

from pathlib import Path

import judge
import numpy as np
import onnx
from judge import feed_for as feed_for
from judge import opset_of as opset_of
from judge import real_inputs as real_inputs
from onnx import helper, numpy_helper

ROOT = Path(__file__).parents[2]
EXPORTS = ROOT / "tests" / "data" / "exports"
CASES = ROOT / "tests" / "data" / "cases"


def parse(text, opset=17, ir=8, domains="", **constants):
    """A model in ONNX's text syntax; keywords become initializers."""
    model = onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}{domains}]>\n{text}')
    for name, value in constants.items():
        array = np.asarray(value)
        is_literal = array.dtype == np.float64 and not isinstance(value, np.ndarray)
        model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32) if is_literal else array, name))
    return model


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def run(model, *arrays):
    return judge.run(onnx.load(model) if isinstance(model, str | Path) else model, arrays)


def assert_close(got, want):
    assert judge.difference(got, want) is None


def assert_same(before, after, *arrays):
    onnx.checker.check_model(after, full_check=True)
    assert_close(run(after, *arrays), run(before, *arrays))


def nodes(model_or_graph):
    return judge.all_nodes(getattr(model_or_graph, "graph", model_or_graph))


def ops(model):
    return [node.op_type for node in nodes(model)]


def attributes(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def names(infos):
    return [info.name for info in infos]


def dims(info):
    return [
        dim.dim_param or (dim.dim_value if dim.HasField("dim_value") else None)
        for dim in info.type.tensor_type.shape.dim
    ]


def entry(result, name):
    return next(each for each in result.report["passes"] if each["name"] == name)
