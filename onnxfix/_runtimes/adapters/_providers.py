"""What the adapters of onnxruntime's plugin providers share: the session, and the reading of its placement."""

import importlib
import os
from typing import Any, Dict, Iterator, List, Optional

from onnxfix._runtimes.protocol import CpuNode, Placement, Request

_CPU = "CPUExecutionProvider"


def plugin_release(package: str) -> str:
    """Imports onnxruntime and a provider's package, and gives the version of that."""
    from importlib.metadata import version

    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for name in ("onnxruntime", package):
        importlib.import_module(name)
    return version(package)


def run_on_provider(
    request: Request, plugin: Any, provider_options: Dict[str, str], compiles_partitions: bool = False
) -> Optional[List[List[Any]]]:
    """An adapter's `run`. A provider either compiles whole partitions, or has a kernel for each node."""
    import onnxruntime

    name = plugin.get_ep_name()
    onnxruntime.register_execution_provider_library(name, plugin.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]
    if not devices:
        raise RuntimeError(f"{name} finds no device")
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(devices[:1], provider_options)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if not compiles_partitions:  # onnxruntime cannot save a compiled graph.
        options.optimized_model_filepath = request.model + ".placed.onnx"
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "placed.weights")
    # By default, Python answers a provider's error by running the whole model on the CPU.
    session = onnxruntime.InferenceSession(request.model, options, enable_fallback=False)
    groups = session.get_provider_graph_assignment_info()
    on_cpu = [node for group in groups if group.ep_name == _CPU for node in group.get_nodes()]
    nodes = [CpuNode(node.name, node.op_type) for node in on_cpu]
    if compiles_partitions:
        request.place(Placement(nodes, sum(group.ep_name != _CPU for group in groups)))
    else:
        request.place(Placement(_reading_data(nodes, options.optimized_model_filepath)))
    if not request.runnable:
        return None
    return [session.run(None, feed) for feed in request.feeds]


def _reading_data(nodes: List[CpuNode], optimized: str) -> List[CpuNode]:
    """The nodes with their outputs, less the arithmetic on shapes inside the operators that onnxruntime expanded."""
    import onnx

    data_nodes = list(_data_nodes(onnx.load(optimized, load_external_data=False)))
    reported = {(node.name, node.op) for node in nodes}
    on_host = {node.output[0] for node in data_nodes if node.op_type == "MemcpyToHost"}
    on_host.update(node.input[0] for node in data_nodes if node.op_type == "MemcpyFromHost")
    return [
        CpuNode(node.name or node.output[0], node.op_type, outputs=list(node.output))
        for node in data_nodes
        # The nodes of an expansion have no names, so only a copy beside one shows which of them is meant.
        if (node.name, node.op_type) in reported and (node.name or not on_host.isdisjoint([*node.input, *node.output]))
    ]


def _data_nodes(model: Any) -> Iterator[Any]:
    data = set()
    graphs = [model.graph]
    for graph in graphs:
        data.update({port.name for port in graph.input} - {weight.name for weight in graph.initializer})
        for node in graph.node:
            bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            graphs += bodies
            if bodies or (node.op_type not in ("Shape", "Size") and not data.isdisjoint(node.input)):
                data.update(filter(None, node.output))
                yield node
