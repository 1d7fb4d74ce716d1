"""Sizes of a model's inputs that follow from others, as the width of a decoder's mask is `past + new`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxfix._graph import symbolic
from onnxfix._graph.ir import Model, Port
from onnxfix._graph.sizes import Size
from onnxfix._graph.symbolic import Dim
from onnxfix._inputs.constraints import Place, SizeConstraints
from onnxfix._support.errors import unknown_name


def value_of(formula: Size, known: Mapping[Dim, int]) -> int | None:
    """None until each of its names has a size."""
    value = symbolic.computed(lambda size: size.substituted(known.get), formula)
    return value if isinstance(value, int) and value >= 0 else None


def require_size_names(ports: Sequence[Port], asked: Mapping[str, object]) -> None:
    """A name may be a whole declaration, or a term of one."""
    named = [size for port in ports for size in port.fact.shape or () if isinstance(size, str)]
    terms = [atom for size in named if (formula := Size.parse(size)) for atom in formula.atoms if isinstance(atom, str)]
    for name in asked:
        if name not in named and name not in terms:
            raise unknown_name("dynamic input size", name, dict.fromkeys(named))


def following_sizes(model: Model, named: Mapping[Dim, int], least_broadcast: int = 2) -> dict[Place, int]:
    """Each dynamic axis whose size is settled once these names have theirs.

    A size of 1 broadcasts against any other, so by default it settles only those that must be equal to it.
    """
    constraints = SizeConstraints(model)
    known = dict(named)
    open_places = {
        (port.name, axis): size
        for port in model.graph.inputs
        for axis, size in enumerate(port.fact.shape or ())
        if not isinstance(size, int)
    }

    def settled(place: Place) -> int | None:
        if open_places[place] in known:
            return known[open_places[place]]
        name, axis = place
        if demanded := constraints.required_size(name, axis):
            return demanded
        for link in constraints.links(*place):
            value = value_of(link.formula, known)
            if value is not None and (value >= least_broadcast or not link.broadcasts):
                return value
        return None

    found: dict[Place, int] = {}
    while new := {place: value for place in open_places.keys() - found.keys() if (value := settled(place)) is not None}:
        found |= new
        for place in sorted(new):
            if isinstance(size := open_places[place], str) and size[0].isalpha():
                known.setdefault(size, new[place])
    return found
