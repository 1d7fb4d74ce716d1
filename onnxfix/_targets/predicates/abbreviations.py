"""The predicates that only abbreviate a `when`."""

from __future__ import annotations

from onnxfix._targets.predicates.registry import expression

expression("constant-data", "constant(inputs[0])")
expression("constant-operand", "any(constant(x) for x in inputs)")
expression("dynamic-spatial-sizes", "unknown(shape(inputs[0])[2:])")
expression("has-scan-outputs", "count(outputs) > count(inputs) - 2")
expression("k-above-3840", "max(k) > 3840")
expression("negative-pads", "any(amount < 0 for amount in pads)")
expression("partial-shape", "start != 0 or given(end)")
expression("skipped-input", "any(not given(x) for x in inputs)")
expression("slice-without-axes", "not given(axes) and not count(starts) == rank(inputs[0])")
expression("small-epsilon", "epsilon < 0.999e-4")

# Unlike `types`, these do not ask for the node to be computed in another type.
expression("cast-other-than-widening-float16", "not (type(inputs[0]) == 'float16' and type(outputs[0]) == 'float32')")
expression("float-data", "type(inputs[0]) in ('float16', 'bfloat16', 'float32', 'float64')")
expression("int32-data", "type(inputs[0]) == 'int32'")
expression(
    "integer-data", "type(inputs[0]) in ('int8', 'int16', 'int32', 'int64', 'uint8', 'uint16', 'uint32', 'uint64')"
)
