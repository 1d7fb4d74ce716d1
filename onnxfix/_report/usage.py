"""The next command or call, with every input named."""

from __future__ import annotations

import keyword
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from onnxfix._graph.ir import Model, Port
from onnxfix._targets.target import Target

Shapes = Sequence[Mapping[str, tuple[int, ...]]]


def usage(target: Target, model: Model, path: str, checked: Shapes) -> str | None:
    if target.family == "tvm":
        return _tvm_call(model.graph.inputs, path, checked)
    return _trtexec(target, model.graph.inputs, path, checked) if target.family == "tensorrt" else None


def _shapes_seen(port: Port, checked: Shapes) -> list[tuple[int, ...]]:
    guess = tuple(size if isinstance(size, int) else 1 for size in port.fact.shape or ())
    return sorted((shapes[port.name] for shapes in checked if port.name in shapes), key=sum) or [guess]


def _trtexec(target: Target, inputs: Sequence[Port], path: str, checked: Shapes) -> str:
    program = "tensorrt_rtx" if "RTX" in target.title else "trtexec"
    words = [program, f"--onnx={path}", f"--saveEngine={os.path.splitext(path)[0]}.engine"]
    if target.max_ir_version == 6:  # TensorRT 7 needs to be told.
        words.append("--explicitBatch")
    dynamic = [port for port in inputs if port.fact.static_shape is None]
    if dynamic and not target.implicit_batch:
        for flag, pick in (("min", min), ("opt", max), ("max", max)):
            specs = []
            for port in dynamic:
                # trtexec splits at colons unless the name is in single quotes.
                name = f"'{port.name}'" if re.search("[:,]", port.name) else port.name
                sizes = map(pick, zip(*_shapes_seen(port, checked), strict=True))
                specs.append(f"{name}:{'x'.join(map(str, sizes))}")
            words.append(f"--{flag}Shapes={','.join(specs)}")
    # A static input takes no shape flag, so a comment names it.
    bound = ", ".join(f"{ascii(port.name)[1:-1]} {ascii(str(port.fact))[1:-1]}" for port in inputs)
    return f"{shlex.join(words)}  # inputs: {bound}"


def _tvm_call(inputs: Sequence[Port], path: str, checked: Shapes) -> str:
    shapes = {port.name: list(_shapes_seen(port, checked)[0]) for port in inputs}
    variables = [
        f"{port.name}_" if keyword.iskeyword(port.name) else port.name if port.name.isidentifier() else f"input_{index}"
        for index, port in enumerate(inputs)
    ]
    return (
        f"mod = tvm.relax.frontend.onnx.from_onnx(onnx.load({path!r}), shape_dict={shapes!r})\n"
        'vm = tvm.relax.VirtualMachine(tvm.compile(tvm.relax.transform.DecomposeOpsForInference()(mod), "llvm"), '
        "tvm.cpu())\n"
        f'outputs = vm["main"]({", ".join(f"tvm.runtime.tensor({name})" for name in variables)})'
    )
