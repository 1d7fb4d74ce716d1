"""A real runtime, behind one connection that serves a whole run."""

from __future__ import annotations

import contextlib
import enum
import importlib
import inspect
import os
import pkgutil
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxfix._evaluate.evaluator import Feed
from onnxfix._files.save import save
from onnxfix._graph import dtypes
from onnxfix._graph.inference import facts_of
from onnxfix._graph.ir import Model
from onnxfix._pipeline.options import Options
from onnxfix._runtimes import adapters, protocol
from onnxfix._runtimes.at_hand import is_among
from onnxfix._runtimes.channel import Broken, Channel, Troubled
from onnxfix._runtimes.placed import Placed, with_node_names
from onnxfix._runtimes.transports import Transport, command_words, transport_for
from onnxfix._support import progress
from onnxfix._support.errors import InputError, brief, unknown_name
from onnxfix._support.wording import install_command
from onnxfix._targets import catalogue
from onnxfix._targets.target import Target
from onnxfix._targets.use import Use

# A large engine takes many minutes to build on a small board.
_RUN_SECONDS = 1800.0
# For a password to be typed, and a large package to be imported.
_START_SECONDS = 300.0
_GRACE_SECONDS = 30.0
# The types that a .npz file holds. Zero is the type of a sequence or a map.
_STORABLE = frozenset({0, dtypes.STRING, *dtypes.PLAIN})
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Symptom(enum.Enum):
    """A way in which a runtime fails."""

    REFUSED = "refused"
    CRASHED = "crashed"
    HUNG = "hung"
    WRONG = "wrong"


@dataclass(frozen=True)
class Answer:
    """What a runtime did with a model, before any output is compared."""

    # None where the runtime took the model. It never knows that it is WRONG.
    symptom: Symptom | None
    said: str = ""
    # The outputs for each feed; None where the model was built and not run.
    results: list[list[Any]] | None = None
    # None where the runtime does not report it.
    placement: Placed | None = None


class Runtime:
    """A real runtime, behind one connection that serves a whole run."""

    def __init__(self, channel: Channel, adapter: ModuleType, release: str, target: Target, options: Options) -> None:
        self._channel = channel
        self._seconds = options.time_limit or _RUN_SECONDS
        self.adapter = adapter
        self.title = f"{adapter.TITLE} {release}".strip() + (f" for the {target.chip.upper()}" if target.chip else "")
        self.release = release
        # The target that was asked for, or the one release of it that was found.
        self.target = target
        # How each model is to be built.
        self.use: Callable[[], Use] = lambda: Use(options.shape_range, options.fp16)
        self.runs = 0
        # That of the last run.
        self.placement: Placed | None = None

    def permits_float16(self, model: Model) -> bool:
        """Whether the build lets the runtime compute any float32 tensor in float16."""
        return "--fp16" in self._words(model) and is_among(self.release, "-10")

    def _words(self, model: Model) -> list[str]:
        """The printed command, for an adapter that follows one. A target with another gets its release's."""
        program = getattr(self.adapter, "PROGRAM", None)
        if program is None:
            return []
        target = self.target
        if program not in target.usage.text:
            target = catalogue.of_release(target.runtime, self.release) or catalogue.resolve(target.runtime)
        return self.use().words(target, model, {})

    def run(self, model: Model, feeds: Sequence[Feed], saved: Sequence[Path] = ()) -> Answer:
        """`saved` may give the model's own file, followed by the files in or below its folder that it needs."""
        self.runs += 1
        self.placement = None
        sent = with_node_names(model) if self.target.accelerator and not saved else model
        try:
            self._send(sent, feeds, saved)
            reply, contents = self._channel.receive(self._seconds + _GRACE_SECONDS)
        except (Troubled, OSError) as trouble:
            raise InputError(f"{self.title} could not be run: {trouble}. No model was written.") from None
        except Broken as broken:
            raise InputError(f"The connection to {self.title} was lost: {broken}. No model was written.") from None
        if reply["symptom"] == Symptom.HUNG.value:
            return Answer(Symptom.HUNG, f"no answer within {self._seconds:g} s")
        if reply["symptom"]:
            return Answer(Symptom(reply["symptom"]), brief(_COLOURS.sub("", reply["said"]), 600))
        if reply.get("placement"):
            self.placement = Placed.read(model, sent, reply["placement"])
        return Answer(None, "", [protocol.load_values(content) for content in contents] or None, self.placement)

    def _send(self, model: Model, feeds: Sequence[Feed], saved: Sequence[Path]) -> None:
        """The files here are gone before the run begins, so that even a kill leaves none."""
        facts = facts_of(model)
        graph = model.graph
        with tempfile.TemporaryDirectory(prefix="onnxfix-") as name:
            folder = Path(name)
            if not saved:
                save(model, folder / "model.onnx")
                saved = [folder / "model.onnx", *folder.glob("*.data")]
            files = {f"model/{path.relative_to(saved[0].parent).as_posix()}": os.fspath(path) for path in saved}
            feed_files = {f"feed{index}.npz": os.fspath(folder / f"{index}.npz") for index in range(len(feeds))}
            for path, feed in zip(feed_files.values(), feeds, strict=True):
                protocol.save_values(path, [_storable(feed[port]) for port in graph.input_names])
            message = {
                "model": next(iter(files)),
                "feeds": list(feed_files),
                "inputs": graph.input_names,
                "outputs": [(output, facts[output].rank) for output in graph.output_names],
                "runnable": all(port.fact.dtype in _STORABLE for port in (*graph.inputs, *graph.outputs)),
                "seconds": self._seconds,
                "settings": {"words": self._words(model), "ranges": self.use().ranges},
            }
            self._channel.send(message, files | feed_files)


def _storable(value: Any) -> Any:
    """A .npz file has no bfloat16 or float8, so those travel as float32."""
    is_exotic = hasattr(value, "dtype") and dtypes.from_numpy(value.dtype) not in _STORABLE
    return value.astype("float32") if is_exotic else value


def adapter_names() -> list[str]:
    modules = [module.name for module in pkgutil.iter_modules(adapters.__path__)]
    return [name.replace("_", "-") for name in modules if not name.startswith("_")]


def _adapter(name: str) -> ModuleType:
    return importlib.import_module(f"{adapters.__name__}.{name.replace('-', '_')}")


@contextlib.contextmanager
def connect(target: Target, options: Options) -> Iterator[Runtime]:
    """Start the runtime that the options name, or else the target's. There is no fallback to another."""
    transport = transport_for(options)
    settings: dict[str, Any] = {"chip": target.chip}
    if options.runtime_command is None:
        adapter = _adapter_of(target)
    elif transport.is_own_interpreter:
        adapter = _adapter("_command")
        settings["command"] = command_words(options.runtime_command)
    else:
        raise InputError("--runtime-command stands instead of --runtime-python and --runtime-ssh. Leave those out.")
    progress.stage(f"starting {adapter.TITLE}")
    start_seconds = max(options.time_limit, _GRACE_SECONDS) if options.time_limit else _START_SECONDS
    with contextlib.ExitStack() as stack:
        try:
            channel = stack.enter_context(contextlib.closing(Channel(transport, start_seconds)))
            channel.send_line({"modules": _sources(adapter), "arguments": [adapter.__name__, settings, start_seconds]})
            greeting, _ = channel.receive(start_seconds)
        except Broken as broken:
            raise InputError(f"{adapter.TITLE} cannot be reached {transport.place}: {broken}.") from None
        if "missing" in greeting:
            raise _missing(adapter, transport, greeting["missing"])
        release = greeting["release"]
        if options.runtime_command is None:
            target = _for_release(target, adapter, release, transport)
        yield Runtime(channel, adapter, release, target, options)


def _adapter_of(target: Target) -> ModuleType:
    if not target.runtime:
        raise InputError(
            f"{target.title} names no runtime to confirm in. Pass --runtime-command, or set `runtime` in its target "
            f"file to one of: {', '.join(adapter_names())}."
        )
    if target.runtime not in adapter_names():
        raise unknown_name("runtime", target.runtime, adapter_names())
    return _adapter(target.runtime)


def _sources(adapter: ModuleType) -> list[tuple[str, str]]:
    """The modules that the other side needs, each after those that it imports."""
    shared = [_adapter(module.name) for module in pkgutil.iter_modules(adapters.__path__) if module.name[0] == "_"]
    server = importlib.import_module("onnxfix._runtimes.server")
    modules = dict.fromkeys([protocol, server, *shared, adapter])
    return [(module.__name__, inspect.getsource(module)) for module in modules]


def _missing(adapter: ModuleType, transport: Transport, why: str) -> InputError:
    sentences = [f"--confirm needs {adapter.TITLE}, which is not usable {transport.place} ({brief(why, 200)})."]
    if hasattr(adapter, "NOTE"):
        sentences.append(adapter.NOTE)
    if transport.is_own_interpreter:
        sentences.append("If another Python or machine has it, pass --runtime-python PATH or --runtime-ssh HOST.")
    if adapter.PACKAGES and transport.is_own_interpreter:
        sentences.append(f"To install it here: {install_command(*adapter.PACKAGES)}")
    elif adapter.PACKAGES:
        sentences.append(f"It comes with: {' '.join(adapter.PACKAGES)}.")
    return InputError(" ".join(sentences))


def _for_release(target: Target, adapter: ModuleType, release: str, transport: Transport) -> Target:
    """The target, which must be of this release. One that names none becomes that of the board or Python given."""
    is_open = not transport.is_own_interpreter and catalogue.is_open(target)
    fits = is_among(release, target.runtime_releases)
    found = catalogue.of_release(target.runtime, release) if is_open or not fits else None
    names = " or ".join([found.name, *catalogue.carriers(found)[:1]]) if found else ""
    if found and is_open:
        note = f"{adapter.TITLE} {release} is installed {transport.place}, so the target is {names}."
        return replace(found, notes=(*found.notes, note))
    if fits:
        return target
    oldest, dash, newest = target.runtime_releases.partition("-")
    wanted = f"{oldest} to {newest}" if newest else f"{oldest} or later" if dash else oldest
    naming = f"Name that release as the target ({names})" if names else "Name that release as the target"
    raise InputError(
        f"--confirm needs {adapter.TITLE} {wanted}, and {release} is installed {transport.place}. "
        f"{naming}, or reach the right one with --runtime-python PATH or --runtime-ssh HOST."
    )
