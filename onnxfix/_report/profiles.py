"""An optimization profile, as trtexec's flags take it."""

from __future__ import annotations

import collections
import re
import shlex
from collections.abc import Sequence

from onnxfix._graph.ir import Port
from onnxfix._graph.symbolic import declared_size
from onnxfix._targets.use import Ranges

# Only names in which the shell sees nothing special.
_NUMBERED = re.compile(r"([A-Za-z_][A-Za-z_.]*)(0|[1-9]\d*)([A-Za-z_.]*)", re.ASCII)
_SHORTEST_SERIES = 3


def profile(varying: Sequence[Port], ranges: Ranges, end: str) -> str:
    """Such as "x:1x3x<min_height>x<min_width>", for the "min", "opt" or "max" end."""
    # A name with a colon is read whole only in single quotes.
    names = (f"'{port.name}'" if ":" in port.name else port.name for port in varying)
    return ",".join(f"{name}:{_sizes(port, ranges, end)}" for name, port in zip(names, varying, strict=True))


def profile_for_bash(varying: Sequence[Port], ranges: Ranges, end: str) -> str:
    """The profile as a quoted word, in which the shell counts through numbered inputs such as a decoder's caches."""
    series: dict[tuple[str, str, str], dict[int, Port]] = collections.defaultdict(dict)
    for port in varying[1:]:  # The first stays written out, since a comma comes before each of the others.
        if parts := _NUMBERED.fullmatch(port.name):
            series[_sizes(port, ranges, end), parts[1], parts[3]][int(parts[2])] = port
    patterns = collections.defaultdict(list)
    counted: set[str] = set()
    for (sizes, prefix, suffix), ports in series.items():
        if len(ports) == max(ports) - min(ports) + 1 >= _SHORTEST_SERIES:
            patterns[sizes].append(f"{prefix}{{{min(ports)}..{max(ports)}}}{suffix}")
            counted.update(port.name for port in ports.values())
    written_out = profile([port for port in varying if port.name not in counted], ranges, end)
    loops = (f'"$(printf {shlex.quote(f",%s:{sizes}")} {" ".join(names)})"' for sizes, names in patterns.items())
    return shlex.quote(written_out) + "".join(loops)


def _sizes(port: Port, ranges: Ranges, end: str) -> str:
    if port.fact.static_shape is not None:
        count = port.fact.static_shape[0] if port.fact.rank else 1
        return "x".join(f"<{end}_value_{index}>" for index in range(count))
    if port.name in ranges:
        return "x".join(map(str, ranges[port.name][0 if end == "min" else 1]))
    return "x".join(_size_to_choose(declared_size(size), axis, end) for axis, size in enumerate(port.fact.shape or ()))


def _size_to_choose(size: int | str | None, axis: int, end: str) -> str:
    if isinstance(size, int):
        return str(size)
    return f"<{end}_{size}>" if size and re.fullmatch(r"\w+", size, re.ASCII) else f"<{end}_axis_{axis}>"
