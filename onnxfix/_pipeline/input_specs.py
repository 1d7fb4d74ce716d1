"""What the user said about the inputs, for models that edits have given other ends or another batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from onnxfix._files.arrays import by_port, read_arrays
from onnxfix._graph.dtypes import Array
from onnxfix._graph.facts import Fact, shapes_clash
from onnxfix._graph.ir import Model, Port
from onnxfix._graph.symbolic import Dim
from onnxfix._inputs.following import following_sizes, require_size_names
from onnxfix._inputs.specification import InputSpec
from onnxfix._pipeline.option_kinds import ShapeRange
from onnxfix._pipeline.options import Options
from onnxfix._support.errors import InputError, unknown_name


def read_given(options: Options, unedited: Model, edited: Model) -> InputSpec:
    """Names and shapes may be those of the model as it was read, or as it is after the edits."""
    ports = {port.name: port for port in (*unedited.graph.inputs, *edited.graph.inputs)}
    for name, ends in options.shape_range.items():
        if name not in ports:
            raise unknown_name("input", name, ports)
        if any(shapes_clash(shape, ports[name].fact.shape) for shape in ends):
            raise InputError(
                f"--shape-range gives {name!r} the shapes {list(ends.smallest)} to {list(ends.largest)}, but it is "
                f"{ports[name].fact}. A static size must be the same in both; --dynamic-batch frees the first."
            )
    data = {}
    if options.input_data is not None:
        data = _by_input(read_arrays(options.input_data, "--input-data"), unedited, edited)
    fitted = dict(data)
    for port in unedited.graph.inputs:
        if port.name in data and _first_size(port.fact) and not shapes_clash(data[port.name].shape, port.fact.shape):
            fitted[port.name] = _with_batch_of(ports[port.name].fact, data[port.name])
    InputSpec(fitted, options.test_shape, values=options.value_range).validate(list(ports.values()))
    ranges = _ranges_from_names(options, unedited, edited) | dict(options.shape_range)
    return InputSpec(data, options.test_shape, ranges, options.value_range)


def _ranges_from_names(options: Options, unedited: Model, edited: Model) -> dict[str, ShapeRange]:
    """The range of each input whose sizes all follow from those that the options name."""
    if not options.size_range and not options.shape_range:
        return {}
    require_size_names([*unedited.graph.inputs, *edited.graph.inputs], options.size_range)
    named: dict[Dim, tuple[int, int]] = {name: (size, size) for name, size in options.fix_size.items()}
    for port in edited.graph.inputs:
        for size, low, high in zip(port.fact.shape or (), *options.shape_range.get(port.name, ((), ())), strict=False):
            if isinstance(size, str) and size.isidentifier():
                named.setdefault(size, (low, high))
    for name, ends in options.size_range.items():
        if named.setdefault(name, ends) != ends:
            raise InputError(f"--size-range gives {name!r} other sizes than --shape-range or --fix-size does.")
    lows = following_sizes(edited, {name: ends[0] for name, ends in named.items()}, least_broadcast=0)
    highs = following_sizes(edited, {name: ends[1] for name, ends in named.items()})
    found = {}
    for port in edited.graph.inputs:
        shape = port.fact.shape or ()
        dynamic = [(port.name, axis) for axis, size in enumerate(shape) if not isinstance(size, int)]
        missing = [place for place in dynamic if place not in lows or place not in highs]
        if dynamic and not missing:
            smallest, largest = (
                tuple(size if isinstance(size, int) else end[port.name, axis] for axis, size in enumerate(shape))
                for end in (lows, highs)
            )
            found[port.name] = ShapeRange(smallest, largest)
        elif port.name not in options.shape_range and not options.size_range.keys().isdisjoint(shape):
            size = shape[missing[0][1]]
            raise InputError(
                f"--size-range leaves a size of {port.name!r} open: it is {port.fact}. "
                + (f"Add --size-range {size}=MIN:MAX." if str(size).isidentifier() and size else "Use --shape-range.")
            )
    return found


def _by_input(arrays: Mapping[str, Array], unedited: Model, edited: Model) -> dict[str, Array]:
    if edited.graph.input_names == unedited.graph.input_names:
        return by_port(arrays, unedited.graph.input_names, "input")
    try:
        data = by_port(arrays, unedited.graph.input_names, "input")
    except InputError:
        return by_port(arrays, edited.graph.input_names, "input")
    # Arrays without names go by position, in whichever model they fit.
    is_named = data.keys() <= arrays.keys()
    if is_named or given_for(unedited, InputSpec(data)).data.keys() == data.keys():
        return data
    return by_port(arrays, edited.graph.input_names, "input")


def given_for(model: Model, given: InputSpec) -> InputSpec:
    """As much of it as fits this model's inputs, in their batch."""
    facts = {port.name: port.fact for port in model.graph.inputs}
    data = {name: _with_batch_of(facts[name], array) for name, array in given.data.items() if name in facts}
    data = {name: array for name, array in data.items() if not shapes_clash(array.shape, facts[name].shape)}
    shapes = {name: _with_static_sizes(facts[name], shape) for name, shape in given.shapes.items() if name in facts}
    values = {name: ends for name, ends in given.values.items() if name in facts}
    return InputSpec(data, shapes, _ranges_for(model.graph.inputs, given.ranges), values)


def _first_size(fact: Fact) -> int | None:
    return fact.shape[0] if fact.shape and isinstance(fact.shape[0], int) else None


def _with_batch_of(fact: Fact, array: Array) -> Array:
    size = _first_size(fact)
    if size is None or array.ndim == 0 or len(array) in (0, size):
        return array
    return array[np.arange(size) % len(array)]


def _with_static_sizes(fact: Fact, shape: Sequence[int]) -> tuple[int, ...]:
    if fact.shape is None:
        return tuple(shape)
    return tuple(old if isinstance(old, int) else new for old, new in zip(fact.shape, shape, strict=True))


def _ranges_for(ports: Sequence[Port], ranges: Mapping[str, Sequence[Sequence[int]]]) -> dict[str, ShapeRange]:
    """An input without a range of its own has one if other inputs give one to each of its named sizes."""
    found = {}
    named: dict[object, tuple[int, int]] = {}
    for port in ports:
        if port.name in ranges:
            found[port.name] = ShapeRange(*(_with_static_sizes(port.fact, end) for end in ranges[port.name]))
            for size, low, high in zip(port.fact.shape or (), *found[port.name], strict=False):
                if isinstance(size, str) and size.isidentifier():
                    named.setdefault(size, (low, high))
    for port in ports:
        shape = port.fact.shape
        if port.name in found or shape is None or port.fact.static_shape is not None:
            continue
        if all(isinstance(size, int) or size in named for size in shape):
            ends = [(size, size) if isinstance(size, int) else named[size] for size in shape]
            found[port.name] = ShapeRange(*zip(*ends, strict=True))
    return found
