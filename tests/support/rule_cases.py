"""Turn the cases that rules carry into models."""

from dataclasses import replace

import numpy as np
from onnx import helper, numpy_helper, shape_inference

from onnxfix._graph import schemas
from onnxfix._rewrite.cases import Fed

NEWEST_IN_ONNXRUNTIME = 28


def operator_of(rule, case):
    return case.op or rule.subjects[0].split("-")[0]


def lowering_opset(rule, case):
    """The newest opset that has the operator, unless onnxruntime can run the same case at an older one."""
    op = operator_of(rule, case)
    if op.startswith("ai.onnx.ml."):
        return 17  # The case's opset is that domain's.
    if case.opset or "." in op:
        return case.opset or 17
    return max(schemas.history(op)[-1].version, 21)


def build(op, case, opset, symbolic):
    """The model, and two sets of inputs for it."""
    domain, _, op = op.rpartition(".")
    infos, constants, inputs, feeds = [], [], [], ([], [])
    for index, spec in enumerate(case.inputs):
        inputs.append("" if spec is None else f"in{index}")
        if isinstance(spec, Fed):
            keeps = case.static is True or not symbolic
            fixed = range(len(spec.shape)) if keeps else case.static
            shape = [
                n if axis in fixed or n < 2 or (len(spec.shape) == 1 and index) else f"n{n}_{axis}"
                for axis, n in enumerate(spec.shape)
            ]
            infos.append(helper.make_tensor_value_info(inputs[-1], spec.dtype, shape))
            dtype = helper.tensor_dtype_to_np_dtype(spec.dtype)
            for seed, feed in enumerate(feeds):
                rng = np.random.default_rng([seed, index])
                draw = (
                    rng.uniform(spec.low, spec.high, spec.shape)
                    if dtype.kind == "f"
                    else rng.integers(spec.low, spec.high + 1, spec.shape)
                )
                feed.append(np.asarray(draw, dtype))
        elif spec is not None:
            constants.append(numpy_helper.from_array(np.asarray(spec), inputs[-1]))
    outputs = [f"out{index}" for index in range(case.outputs)]
    attrs = {name: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for name, v in case.attrs.items()}
    node = helper.make_node(op, inputs, outputs, domain=domain, **attrs)
    graph = helper.make_graph([node], "case", infos, list(map(helper.make_empty_tensor_value_info, outputs)), constants)
    imports = [helper.make_opsetid("", opset)]
    if domain:
        imports.append(helper.make_opsetid(domain, case.opset if domain == "ai.onnx.ml" and case.opset else 1))
    return shape_inference.infer_shapes(helper.make_model(graph, opset_imports=imports, ir_version=10)), feeds


def in_rule_opset(model):
    """A case is written in the form of the rules' opset, at an opset that onnxruntime runs."""
    (node,) = model.graph.nodes
    return model if node.domain else model.with_graph(model.graph.with_nodes([replace(node, opset=schemas.RULE_OPSET)]))


def declare_outputs(model, results):
    """Exporters declare every output, also where inference cannot."""
    for info, value in zip(model.graph.output, map(np.asarray, results), strict=True):
        if not info.type.tensor_type.HasField("shape"):
            dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
            info.CopyFrom(helper.make_tensor_value_info(info.name, dtype, [None] * value.ndim))
