"""onnxruntime's plugin providers, for runtimes.py: QNN's emulator of a Snapdragon X Elite, and WebGPU.

    python providers.py {qnn,webgpu} model.onnx

That prints, as JSON, the operator and the name of each node that reads data and falls back to the CPU.
"""

from __future__ import annotations

import glob
import importlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

PLUGINS = {"qnn": "onnxruntime_qnn", "webgpu": "onnxruntime_ep_webgpu"}


def _session(provider: str, model: Any, optimized: str = "") -> Any:
    import onnxruntime as ort

    plugin = importlib.import_module(PLUGINS[provider])
    settings = {}
    if provider == "qnn":  # Without a chip, the emulator computes in float32.
        settings = {"soc_model": "60", "htp_arch": "73", "offload_graph_io_quantization": "0"}
        settings["backend_path"] = plugin.get_qnn_htp_path()
    else:
        os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
        for driver in glob.glob(f"{sys.prefix}/vulkan/share/vulkan/icd.d/*.json"):
            os.environ.setdefault("VK_ICD_FILENAMES", driver)
    ort.set_default_logger_severity(3)
    ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    device = next((each for each in ort.get_ep_devices() if each.ep_name == plugin.get_ep_name()), None)
    if device is None:
        raise ImportError("the provider offers no device")
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.optimized_model_filepath = optimized
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices([device], settings)
    return ort.InferenceSession(model, options, enable_fallback=False)


def run(provider: str, model: Path, arrays: list[Any]) -> list[Any]:
    session = _session(provider, str(model))
    return session.run(None, {port.name: array for port, array in zip(session.get_inputs(), arrays, strict=True)})


def _walk(graph: Any) -> Iterator[tuple[Any, list[Any]]]:
    for node in graph.node:
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        yield node, bodies
        for body in bodies:
            yield from _walk(body)


def _shape_arithmetic(graph: Any) -> Iterator[str]:
    data = {port.name for port in graph.input} - {weight.name for weight in graph.initializer}
    for node, bodies in _walk(graph):
        data.update(port.name for body in bodies for port in body.input)
        if bodies or (node.op_type not in ("Shape", "Size") and data.intersection(node.input)):
            data.update(filter(None, node.output))
        else:
            yield node.name


def fallbacks(provider: str, path: str) -> list[tuple[str, str]]:
    import onnx

    model = onnx.load(path)
    for index, (node, _) in enumerate(_walk(model.graph)):
        node.name = node.name or f"unnamed_{index}"
    with tempfile.TemporaryDirectory() as folder:
        # The optimized graph shows the arithmetic inside expanded operators. A compiled one cannot be saved.
        optimized = f"{folder}/optimized.onnx" if provider == "webgpu" else ""
        session = _session(provider, model.SerializeToString(), optimized)
        harmless = set(_shape_arithmetic((onnx.load(optimized) if optimized else model).graph))
    groups = [each for each in session.get_provider_graph_assignment_info() if each.ep_name == "CPUExecutionProvider"]
    return [(node.op_type, node.name) for group in groups for node in group.get_nodes() if node.name not in harmless]


if __name__ == "__main__":
    print("\n" + json.dumps(fallbacks(*sys.argv[1:])))
