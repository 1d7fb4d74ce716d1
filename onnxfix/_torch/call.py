"""A call of a module, as a function from named tensors to named tensors that leaves the caller's objects alone."""

from __future__ import annotations

import contextlib
import copy
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from onnxfix._graph.edits import Namer
from onnxfix._support.errors import InputError, brief
from onnxfix._torch import nests
from onnxfix._torch.nests import Place

Tensors = dict[str, Any]

# What transformers calls the cache that a model returns. It needs other names than the cache that went in.
_CACHE_KEYS = ("cache", "cache_params", "past_key_values")


class Call:
    """A call of a module, as a function from named tensors to named tensors."""

    def __init__(
        self,
        module: Any,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        input_names: Sequence[str],
        output_names: Sequence[str],
    ) -> None:
        self.module = module
        self._arguments = _bound(module, args, kwargs)
        chosen = [*input_names, *output_names]
        if repeated := [name for name in chosen if chosen.count(name) > 1]:
            raise InputError(f"input_names and output_names use the name {repeated[0]!r} twice.")
        self._names = Namer(chosen)
        try:
            given = dict(nests.leaves(self._arguments.arguments))
        except RecursionError:
            raise InputError("args hold an object that refers to itself. Pass its tensors instead.") from None
        self.input_places = self._named(_tensor_places(given), input_names, "input")
        self.inputs: Tensors = {name: given[place] for name, place in self.input_places.items()}
        try:
            results, after = self._run_alone(self.inputs)
        except Exception as error:
            raise InputError(f"The module does not run on args: {type(error).__name__}: {brief(error)}") from error
        self.output_places = self._named(_tensor_places(results), output_names, "output")
        if not self.output_places:
            raise InputError("forward returns no tensor, so there is nothing to export.")
        self.outputs: Tensors = {name: results[place] for name, place in self.output_places.items()}
        self.left_out = {
            self._names.fresh(nests.name_of(place)): value
            for place, value in results.items()
            if not torch.is_tensor(value) and not nests.is_in_object(place)
        }
        # Python numbers beside the input tensors that forward changes. A file can hold only their first values.
        holders = {place[:-1] for place in self.input_places.values()}
        self.counters = [
            nests.name_of(self.as_passed(place))
            for place, value in given.items()
            if place[:-1] in holders and type(value) in (int, float) and after.get(place, value) != value
        ]

    def _named(self, places: Sequence[Place], chosen: Sequence[str], side: str) -> dict[str, Place]:
        """As in torch.onnx.export, the chosen names go to the first tensors."""
        if len(chosen) > len(places):
            found = ", ".join(map(nests.name_of, places)) or "none"
            raise InputError(f"{side}_names has {len(chosen)} names, but the {side} tensors are: {found}.")
        named = dict(zip(chosen, places, strict=False))
        for place in places[len(chosen) :]:
            words = place
            if nests.is_in_object(place) and side == "input":
                words = self.as_passed(place)
            elif nests.is_in_object(place) and place[0] in _CACHE_KEYS:
                words = ("present", *place[1:])
            named[self._names.fresh(nests.name_of(words))] = place
        return named

    def as_passed(self, place: Place) -> Place:
        """The place of an input, starting at the caller's own keyword where that went into **kwargs."""
        parameter = self._arguments.signature.parameters[str(place[0])]
        return place[1:] if parameter.kind is inspect.Parameter.VAR_KEYWORD else place

    def _run(self, module: Any, tensors: Iterable[Any]) -> tuple[Any, Any]:
        """What forward returns, and its arguments afterwards."""
        given = dict(zip(self.input_places.values(), tensors, strict=True))
        arguments = nests.mapped(
            self._arguments.arguments, lambda place, leaf: given[place] if place in given else nests.private_copy(leaf)
        )
        bound = inspect.BoundArguments(self._arguments.signature, arguments)
        return module(*bound.args, **bound.kwargs), arguments

    def _run_alone(self, inputs: Tensors) -> tuple[dict[Place, Any], dict[Place, Any]]:
        with borrowed(self.module), torch.no_grad():
            returned, arguments = self._run(self.module, copies(inputs))
            # A returned buffer is about to get its old values back.
            results = {place: leaf.clone() if torch.is_tensor(leaf) else leaf for place, leaf in nests.leaves(returned)}
        return results, dict(nests.leaves(arguments))

    def outputs_for(self, inputs: Tensors) -> Tensors | None:
        """None if the module does not take these inputs."""
        try:
            results = self._run_alone(inputs)[0]
            return {name: results[place] for name, place in self.output_places.items()}
        except Exception:
            return None

    def flat_module(self) -> Any:
        def forward(wrapper: Any, *tensors: Any) -> tuple[Any, ...]:
            results = dict(nests.leaves(self._run(wrapper.model, tensors)[0]))
            # A tensor that is returned twice, or that is an input, would otherwise lose a name.
            return tuple(results[place].clone() for place in self.output_places.values())

        wrapper = type("Flat", (torch.nn.Module,), {"forward": forward})()
        wrapper.model = self.module
        return wrapper.eval()


def copies(tensors: Tensors) -> tuple[Any, ...]:
    """forward may write to its inputs, and an exporter takes one tensor passed twice for one input."""
    return tuple(tensor.detach().clone() for tensor in tensors.values())


def arrays(tensors: Tensors) -> dict[str, Any]:
    plain = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    return {name: (t.float() if t.dtype == torch.bfloat16 else t).numpy() for name, t in plain.items()}


def _tensor_places(values: Mapping[Place, Any]) -> list[Place]:
    return [place for place, value in values.items() if torch.is_tensor(value)]


@contextlib.contextmanager
def borrowed(module: Any) -> Iterator[None]:
    """Put the module in eval mode. Afterwards its modes, attributes, buffers and the random state are as before."""
    modes = [(part, part.training) for part in module.modules()]
    attributes = [vars(part) for part in module.modules()]
    members = [member for each in attributes for member in each.values()]
    containers = [(each, copy.copy(each)) for each in (*attributes, *members) if isinstance(each, dict | list)]
    states = [
        (tensor, tensor.detach().clone())
        for tensor in (*module.buffers(), *filter(torch.is_tensor, members))
        if tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor)
    ]
    try:
        with torch.random.fork_rng(devices=[]):
            module.eval()
            yield
    finally:
        for container, content in containers:
            if isinstance(container, list):
                container[:] = content
            else:
                container.clear()
                container.update(content)
        for tensor, values in states:
            if not torch.equal(tensor, values):
                tensor.data = values
        for part, was_training in modes:
            part.training = was_training


def _bound(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
    try:
        return _signature(module).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"args do not fit {type(module).__name__}.forward: {error}. Pass them as a tuple.") from None


def _signature(module: Any) -> inspect.Signature:
    if not isinstance(module, torch.jit.ScriptModule):
        return inspect.signature(module.forward)
    return inspect.Signature(
        [
            inspect.Parameter(
                re.sub(r"\W", "_", argument.name),
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
            )
            for argument in module.forward.schema.arguments[1:]
        ]
    )
