"""An adapter for an NPU that leaves some operators to the CPU, and gets Softplus wrong."""

from onnxfix._runtimes.protocol import CpuNode, Placement

TITLE = "Toy NPU"
PACKAGES = ()
BUILT = "built it"
RAN = "ran it"
ON_CPU = ("LogSoftmax", "Mish", "Shape", "Gather", "NonZero")


def release():
    import onnx.reference  # noqa: F401

    return "1.0"


def run(request):
    import onnx.reference

    model = onnx.load(request.model)
    nodes = model.graph.node
    on_cpu = (*ON_CPU, "Sin") if model.opset_import[0].version > 21 else ON_CPU
    request.place(Placement([CpuNode(n.name, n.op_type, "no kernel") for n in nodes if n.op_type in on_cpu]))
    for node in nodes:
        if node.op_type == "Softplus":
            node.op_type = "Relu"
    return [onnx.reference.ReferenceEvaluator(model).run(None, feed) for feed in request.feeds]
