"""onnxsim, in a child process because it can kill the one it runs in."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnx import ModelProto

from onnxfix._toolkit.graph import Model, read_model, schemas, with_original_details, write_model
from onnxfix._toolkit.numbers import Crashed, isolated, time_limit
from onnxfix._toolkit.passes import (
    FOLDED_GROWTH_BYTES,
    RUN_SECONDS,
    Context,
    InputError,
    Outcome,
    brief,
    exceeds_one_file,
)

from ..repair import repair

# These would bring in operators of onnxruntime's own domain.
_CONTRIB_FUSIONS = ["fuse_attention", "fuse_gqa"]


def run_onnxsim(model: Model, **settings: Any) -> Model:
    """Raises Crashed if onnxsim is missing, dies, hangs or raises."""
    try:
        import onnxsim  # Here, so that only runs that need it pay for it, and pay once.
    except ModuleNotFoundError:  # It has no wheel for Intel Macs, so there it is optional.
        raise Crashed("is not installed") from None

    def job() -> bytes:
        try:
            with time_limit(RUN_SECONDS + model.graph.weight_bytes / 1e6 + len(model.graph.nodes) / 100):
                proto = write_model(replace(model, listed_weights=(), ir_version=max(model.ir_version, 4)))
                del proto.graph.value_info[:]
                return bytes(onnxsim.simplify(proto, certify=False, **settings)[0].SerializeToString())
        except Exception as error:
            raise Crashed(f"failed: {brief(error, 200)}") from None

    return read_model(ModelProto.FromString(isolated(job)))


def simplify(model: Model, context: Context) -> Outcome | None:
    """Run onnxsim's full optimisation, such as fusing Conv and BatchNormalization. Only with --simplify."""

    def skipped(why: str) -> Outcome:
        return Outcome(model, warnings=(f"--simplify was skipped: {why}.",))

    if exceeds_one_file(model):
        return skipped("onnxsim would need more than 2 GB of weights in one message")
    left_out = list(_CONTRIB_FUSIONS)
    if any(map(schemas.is_random, model.graph.all_nodes())):
        left_out.append("eliminate_common_subexpression")
    try:
        simpler = run_onnxsim(model, skipped_optimizers=left_out, tensor_size_threshold="1MB")
        if simpler.graph.input_names != model.graph.input_names or simpler.opset != model.opset:
            return skipped("onnxsim changed the inputs or the opset")
        graph = replace(simpler.graph, inputs=model.graph.inputs, outputs=model.graph.outputs)
        simpler = repair(with_original_details(simpler.with_graph(graph), model))[0]
    except (Crashed, InputError) as error:
        return skipped(f"onnxsim {error}" if isinstance(error, Crashed) else f"its result is invalid. {error}")
    if simpler.graph.weight_bytes > 1.1 * model.graph.weight_bytes + FOLDED_GROWTH_BYTES:
        return skipped("it would make the weights larger")
    before, after = (sum(1 for _ in each.graph.all_nodes()) for each in (model, simpler))
    return Outcome(simpler, f"onnxsim: {before:,} nodes before, {after:,} after")
