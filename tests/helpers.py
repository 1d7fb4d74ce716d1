"""Ways to make and judge models that use nothing of onnxfix's own checking."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

ROOT = Path(__file__).parent.parent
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


def real_inputs(model):
    weights = {tensor.name for tensor in model.graph.initializer}
    return [info for info in model.graph.input if info.name not in weights]


def feed_for(model, arrays):
    """By position, since a repair may rename or retype inputs."""
    return {
        info.name: np.asarray(array).astype(helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type))
        for info, array in zip(real_inputs(model), arrays, strict=True)
    }


def run(model, *arrays):
    model = onnx.load(model) if isinstance(model, str | Path) else model
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except Exception as error:
        if not any(sign in str(error) for sign in ("NOT_IMPLEMENTED", "under development", "layout == 1")):
            raise
        return ReferenceEvaluator(model).run(None, feed_for(model, arrays))
    return session.run(None, feed_for(model, arrays))


def assert_close(got, want):
    assert len(got) == len(want)
    for a, b in zip(map(np.asarray, got), map(np.asarray, want), strict=True):
        assert a.shape == b.shape
        if b.dtype.kind != "f":
            np.testing.assert_array_equal(a, b)
            continue
        rtol = 1e-2 if b.dtype == np.float16 else 1e-3
        scale = np.abs(b[np.isfinite(b)].astype(np.float64)).max(initial=0)
        np.testing.assert_allclose(a.astype(np.float64), b.astype(np.float64), rtol, rtol * 0.2 * scale + 1e-30)


def assert_same(before, after, *arrays):
    onnx.checker.check_model(after, full_check=True)
    assert_close(run(after, *arrays), run(before, *arrays))


def nodes(model_or_graph):
    for node in getattr(model_or_graph, "graph", model_or_graph).node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g)


def ops(model):
    return [node.op_type for node in nodes(model)]


def attributes(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def opset_of(model):
    return next(entry.version for entry in model.opset_import if not entry.domain)


def names(infos):
    return [info.name for info in infos]


def dims(info):
    return [
        dim.dim_param or (dim.dim_value if dim.HasField("dim_value") else None)
        for dim in info.type.tensor_type.shape.dim
    ]


def entry(result, name):
    return next(each for each in result.report["passes"] if each["name"] == name)
