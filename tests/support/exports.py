"""The PyTorch exports in data/exports, with inputs and the right outputs."""

import json

import numpy as np
import onnx
from corpus import sample
from helpers import EXPORTS, real_inputs, run

MANIFEST = json.loads((EXPORTS / "manifest.json").read_text())


def inputs_for(name):
    specs, rng = MANIFEST[name]["cases"][0], np.random.default_rng(0)
    return [sample(specs[info.name], rng) for info in real_inputs(onnx.load(EXPORTS / name))]


def static_shapes(name):
    """For `fix_shape`: the sizes of `inputs_for`."""
    infos = real_inputs(onnx.load(EXPORTS / name))
    return {info.name: array.shape for info, array in zip(infos, inputs_for(name), strict=True)}


def right_answers(name, report):
    """Inputs, and what the original gives for the outputs that the repair kept. For an invalid export, PyTorch's."""
    if reference := MANIFEST[name].get("reference"):
        arrays = np.load(EXPORTS / reference)
        inputs, outputs = ([arrays[key] for key in arrays if key.startswith(side)] for side in ("in", "out"))
    else:
        inputs = inputs_for(name)
        outputs = run(EXPORTS / name, *inputs)
    ports = zip(report["before"]["outputs"], outputs, strict=True)
    return inputs, [value for port, value in ports if port["name"] not in report["removed_outputs"]]
