"""A target as the rest of onnxfix sees it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NewType

from onnxfix._graph import schemas

ElementType = NewType("ElementType", int)
# Marks a field that onnxfix fills in. Every other field is a key of target files, read according to its type.
DERIVED = {"derived": True}


@dataclass(frozen=True)
class Restriction:
    """A form of a node that a target refuses or miscomputes. It applies where all its conditions hold."""

    ops: tuple[str, ...]
    why: str
    conditions: Mapping[str, Any] = field(metadata=DERIVED)
    # The name by which a target that inherits it can remove it.
    id: str = ""
    evidence: str = ""
    source: str = ""
    advice: str = ""
    example: str = ""
    # Fragments of the runtime's own words, with ... where they vary.
    message: tuple[str, ...] = ()
    miscomputes: bool = False
    # True where the node is right, but runs on the CPU. It is then no objection.
    falls_back: bool = False
    # False where a rewrite would defeat the purpose of the node.
    rewrite: bool = True
    # True for a fault that only rare values meet, and that no rewrite avoids. It is then no objection.
    warns: bool = False
    # For a fault that only integers beyond this magnitude meet. Their ranges then decide whether it is an objection.
    exact_below: int = 0

    def is_on(self, kind: str) -> bool:
        """A "*" stands for the operators of the standard domain."""
        return kind in self.ops or ("*" in self.ops and "." not in kind)


class Language(enum.Enum):
    """The language of a usage line, which decides how its values are quoted."""

    SHELL = "shell"
    PYTHON = "python"
    JAVASCRIPT = "javascript"


@dataclass(frozen=True)
class Usage:
    """Templates of the next command or call. It is printed, and never run."""

    text: str = ""
    language: Language = Language.SHELL
    if_dynamic: str = ""
    if_quantized: str = ""
    if_fp16: str = ""
    if_kept_in_float32: str = ""
    # For a file with floats of 16 bits or fewer. It stands instead of the three above.
    if_typed: str = ""
    # How one input is passed, for $arguments.
    argument: str = "$name"


@dataclass(frozen=True, eq=False)
class Target:
    """What a runtime accepts, as data. docs/target-files.md describes each setting."""

    name: str = field(metadata=DERIVED)
    family: str = field(metadata=DERIVED)
    title: str
    release: str = field(default="", metadata=DERIVED)
    evidence: str = ""
    notes: tuple[str, ...] = field(default=(), metadata=DERIVED)
    # The adapter that --confirm uses, and the releases that it may find there: "8.2", "8.6-11.5", "8.6-" or any.
    runtime: str = ""
    runtime_releases: str = ""
    # The chip that the runtime compiles for, where it has a choice.
    chip: str = ""
    # True where the target is the ONNX specification itself, which any runtime may stand for.
    is_specification: bool = field(default=False, metadata=DERIVED)
    min_opset: int = 1
    max_opset: int = schemas.NEWEST_OPSET
    other_opsets: tuple[int, ...] = ()
    max_domain_opsets: Mapping[str, int] = field(default_factory=dict)
    max_ir_version: int = 0
    # None where every operator, of any domain, passes.
    operators: frozenset[str] | None = None
    # What messages call the device of a target that can leave nodes to the CPU, and the operators that it may get.
    accelerator: str = ""
    accelerated_operators: frozenset[str] | None = None
    # True for that device by itself, where falling back counts as an objection.
    refuses_fallbacks: bool = field(default=False, metadata=DERIVED)
    absent_types: frozenset[int] = frozenset()
    absent_input_types: frozenset[int] = frozenset()
    absent_output_types: frozenset[int] = frozenset()
    boundary_types: frozenset[int] = frozenset()
    narrowed_types: frozenset[int] = frozenset()
    # What a blocker about int64 calls the target, where only some of its releases narrow.
    narrowed_by: str = ""
    # The type that it computes float32 tensors in, if that is another.
    computes_in: ElementType | None = None
    max_rank: int = 0
    implicit_batch: bool = False
    static_sizes: bool = False
    needs_input_ranks: bool = False
    ties_sizes_by_name: bool = False
    keeps_size_names_through: frozenset[str] = frozenset()
    weights_as_inputs: bool = False
    constant_outputs: bool = True
    empty_outputs: bool = True
    passthrough_outputs: bool = True
    shared_constants: bool = True
    unread_inputs: bool = True
    external_data: bool = True
    local_functions: bool = True
    sequences: bool = True
    value_info: bool = True
    identifier_inputs: bool = False
    # What arithmetic on sizes may use. None, no types and a rank of 0 stand for any.
    size_operators: frozenset[str] | None = None
    size_refused_operators: frozenset[str] = frozenset()
    size_types: frozenset[int] = frozenset()
    size_max_rank: int = 0
    # False where all that a size depends on counts as arithmetic on sizes, back to the inputs.
    sizes_from_data: bool = True
    # Whether it reads small weights through a blocked DequantizeLinear, in front of a Transpose or a Gather.
    blocked_weights: bool = False
    # The operators through which it reads int8 weights as floats, of Cast and DequantizeLinear.
    widens_weights_by: frozenset[str] = frozenset()
    folds_at_import: tuple[str, ...] = ()
    prefer: tuple[str, ...] = ()
    avoid: tuple[str, ...] = ()
    usage: Usage = field(default_factory=Usage)
    restrictions: tuple[Restriction, ...] = ()
    # (operator version, type parameter, element type) without a kernel.
    missing_kernels: frozenset[tuple[str, str, int]] = field(default=frozenset(), repr=False, metadata=DERIVED)

    @functools.cached_property
    def _by_operator(self) -> dict[str, list[Restriction]]:
        return {}

    def restrictions_for(self, kind: str) -> list[Restriction]:
        """The restrictions that object to an operator, which is named with its domain."""
        if kind not in self._by_operator:
            binding = (rule for rule in self.restrictions if not (rule.warns or rule.exact_below or rule.falls_back))
            self._by_operator[kind] = [rule for rule in binding if rule.is_on(kind)]
        return self._by_operator[kind]

    @functools.cached_property
    def _fallbacks(self) -> list[Restriction]:
        return [rule for rule in self.restrictions if rule.falls_back]

    def fallbacks_for(self, kind: str) -> list[Restriction]:
        """The restrictions that leave an operator to the CPU."""
        return [rule for rule in self._fallbacks if rule.is_on(kind)]
