"""Apply the settings of a target file, built in or the user's, on top of a target."""

from __future__ import annotations

import functools
import shlex
import string
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

from onnxfix._graph import dtypes, schemas
from onnxfix._graph.patterns import Pattern
from onnxfix._support.errors import InputError, unknown_name
from onnxfix._targets import expressions
from onnxfix._targets.conditions import OF_SEVERAL_NODES
from onnxfix._targets.predicates.registry import predicates
from onnxfix._targets.subject import POSITION, operand_names
from onnxfix._targets.target import DERIVED, ElementType, Language, Restriction, Target, Usage

# Takes a key and its value as TOML gives it, and returns the value as the dataclass holds it.
Reader = Callable[[str, Any], Any]
_KINDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "a table"}
PLACEHOLDERS = (
    "model",
    "stem",
    "min_shapes",
    "opt_shapes",
    "max_shapes",
    "shapes",
    "layers",
    "float_layers",
    "chip",
    "arguments",
    "input_names",
    "output_names",
    "external_data",
    "name",
    "key",
    "type",
    "shape",
)


def _typed(key: str, value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise InputError(f"{key} must be {_KINDS[kind]}, not {value!r}.")
    return value


def _plain(kind: type) -> Reader:
    return functools.partial(_typed, kind=kind)


def _texts(key: str, value: Any) -> tuple[str, ...]:
    return tuple(_typed(f"Each entry of {key}", text, str) for text in _typed(key, value, list))


def name_list(key: str, value: Any) -> tuple[str, ...]:
    """A list of names, or one text of names with spaces or commas between."""
    return tuple(value.replace(",", " ").split()) if isinstance(value, str) else _texts(key, value)


def _type(key: str, value: Any) -> int:
    name = _typed(key, value, str).lower()
    if name not in dtypes.BY_NAME:
        raise unknown_name("element type", name, dtypes.BY_NAME)
    return dtypes.BY_NAME[name]


def _types(key: str, value: Any) -> frozenset[int]:
    return frozenset(_type(key, name) for name in name_list(key, value))


def _opsets(key: str, value: Any) -> tuple[int, ...]:
    return tuple(_typed("An opset", opset, int) for opset in _typed(key, value, list))


def _opsets_by_domain(key: str, value: Any) -> dict[str, int]:
    return {name: _typed(f'"{name}" in {key}', opset, int) for name, opset in _typed(key, value, dict).items()}


def _operators(key: str, value: Any, known: Collection[str] = ()) -> tuple[str, ...]:
    names = name_list(key, value)
    for name in names:
        if name != "*" and "." not in name and name not in known and name not in schemas.operators():
            raise unknown_name("operator", name, sorted(schemas.operators()))
    return names


def _operator_set(key: str, value: Any) -> frozenset[str]:
    return frozenset(_operators(key, value))


def _operator_set_or_any(key: str, value: Any) -> frozenset[str] | None:
    names = _operator_set(key, value)
    return None if "*" in names else names


def _language(key: str, value: Any) -> Language:
    names = [language.value for language in Language]
    if value not in names:
        raise unknown_name(key, value, names)
    return Language(value)


def _one_or_more_texts(key: str, value: Any) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else _texts(key, value)


def _bounds(key: str, value: Any) -> tuple[int, ...]:
    if [type(bound) for bound in _typed(key, value, list)] != [int, int]:
        raise InputError(f"{key} must be [lowest, highest], not {value!r}.")
    return tuple(value)


def _values(key: str, value: Any) -> dict[str, list[Any]]:
    return {name: each if isinstance(each, list) else [each] for name, each in _typed(key, value, dict).items()}


def _expression(key: str, value: Any) -> expressions.Expression:
    return expressions.parse(_typed(key, value, str))


def _form(key: str, value: Any) -> str:
    if _typed(key, value, str) not in predicates():
        raise unknown_name("form", value, predicates())
    return str(value)


_BY_ANNOTATION: dict[Any, Reader] = {
    str: _plain(str),
    int: _plain(int),
    bool: _plain(bool),
    frozenset[int]: _types,
    frozenset[str]: _operator_set,
    frozenset[str] | None: _operator_set_or_any,
    tuple[int, ...]: _opsets,
    tuple[str, ...]: name_list,
    Mapping[str, int]: _opsets_by_domain,
    ElementType | None: _type,
    Language: _language,
}


def _readers(cls: type, **special: Reader) -> dict[str, Reader]:
    """A reader for each field that a file may state."""
    annotations = typing.get_type_hints(cls)
    stated = [each.name for each in fields(cls) if each.metadata != DERIVED]
    return {name: special.get(name) or _BY_ANNOTATION[annotations[name]] for name in stated}


SETTINGS = _readers(
    Target, operators=name_list, accelerated_operators=name_list, usage=_plain(dict), restrictions=_plain(list)
)
SETTINGS |= dict.fromkeys(("add_operators", "remove_operators", "remove_restrictions"), name_list)
USAGE_KEYS = _readers(Usage)
REMARKS = _readers(Restriction, message=_one_or_more_texts)
_CONDITIONS: dict[str, Reader] = {
    **dict.fromkeys(("is", "is_not"), _values),
    **dict.fromkeys(("computed", "given", "omitted"), name_list),
    "fed_by": lambda key, value: Pattern.fed_by(name_list(key, value)),
    "pattern": lambda key, value: Pattern.parse(_typed(key, value, str)),
    **dict.fromkeys(("rank_outside", "opsets"), _bounds),
    **dict.fromkeys(("dynamic", "extra_outputs", "first_output_read", "tangled"), _plain(bool)),
    "types": _types,
    "inside": _operators,
    "operand": _plain(str),
    "form": _form,
    "when": _expression,
    "feeder_when": lambda key, table: {op: _expression(key, text) for op, text in _typed(key, table, dict).items()},
}
CONDITION_KEYS = tuple(_CONDITIONS)


def _read(what: str, table: Mapping[str, Any], readers: Mapping[str, Reader]) -> dict[str, Any]:
    for key in table:
        if key not in readers:
            raise unknown_name(what, key, readers)
    return {key: readers[key](key, value) for key, value in table.items()}


def applied(target: Target, settings: Mapping[str, Any]) -> Target:
    """The target with these settings. Restrictions add to the ones that it has."""
    changes = _read("setting", settings, SETTINGS)
    operators = _changed_operators(target, changes)
    added = [restriction_of(row, operators or ()) for row in changes.get("restrictions", ())]
    changes["operators"] = operators
    changes["restrictions"] = (*_kept(target.restrictions, changes.get("remove_restrictions", ())), *added)
    if (names := changes.get("accelerated_operators")) is not None:
        names = _operators("accelerated_operators", list(names), operators or ())
        changes["accelerated_operators"] = None if "*" in names else frozenset(names)
    if changes.get("accelerated_operators") is not None or any(each.falls_back for each in added):
        changes["accelerator"] = changes.get("accelerator") or target.accelerator or "accelerator"
    changes["usage"] = _usage(target.usage, changes.get("usage", {}))
    changes["max_domain_opsets"] = {**target.max_domain_opsets, **changes.get("max_domain_opsets", {})}
    return replace(target, **{each.name: changes[each.name] for each in fields(target) if each.name in changes})


def _changed_operators(target: Target, changes: Mapping[str, Any]) -> frozenset[str] | None:
    if changes.keys().isdisjoint(("operators", "add_operators", "remove_operators")):
        return target.operators
    operators = schemas.operators() if target.operators is None else target.operators
    if "operators" in changes:
        operators = frozenset(_operators("operators", list(changes["operators"]), operators))
    operators = operators.union(changes.get("add_operators", ()))
    return operators.difference(_operators("remove_operators", list(changes.get("remove_operators", ())), operators))


def _kept(restrictions: tuple[Restriction, ...], removed: tuple[str, ...]) -> list[Restriction]:
    if "*" in removed:
        return []
    ids = sorted({restriction.id for restriction in restrictions if restriction.id})
    for name in removed:
        if name not in ids:
            raise unknown_name("inherited restriction", name, ids)
    return [restriction for restriction in restrictions if restriction.id not in removed]


def _usage(inherited: Usage, table: Mapping[str, Any]) -> Usage:
    changes = _read("key of usage", table, USAGE_KEYS)
    usage = replace(inherited, **changes)
    for key in changes.keys() - {"language"}:
        template = string.Template(changes[key])
        if not template.is_valid():
            raise InputError(f"In usage, {key} has a $ that names nothing. Write $$ for the sign itself.")
        for name in template.get_identifiers():
            if name not in PLACEHOLDERS:
                raise unknown_name("placeholder", name, PLACEHOLDERS)
        try:
            if usage.language is Language.SHELL:
                shlex.split(changes[key])
        except ValueError as error:
            raise InputError(f"In usage, {key} cannot be split into words: {error}.") from None
    return usage


def restriction_of(row: Any, known_operators: Collection[str] = ()) -> Restriction:
    for key in ("ops", "why"):
        if key not in _typed("A restriction", row, dict):
            raise InputError(f"A restriction needs the key {key!r}.")
    remarks = _read("key of a restriction", row, REMARKS | _CONDITIONS)
    conditions = {key: remarks.pop(key) for key in row if key in _CONDITIONS}
    patterns = [conditions[key] for key in OF_SEVERAL_NODES if key in conditions]
    _operators("ops", [*remarks["ops"], *(kind for each in patterns for kind in each.kinds)], known_operators)
    named = [name for key in ("is", "is_not", "computed", "given", "omitted") for name in conditions.get(key, ())]
    if "when" in conditions:
        named += conditions["when"].operands
    if conditions.get("operand", "*") != "*":
        named.append(conditions["operand"])
    # A misspelt operand would make a restriction that never applies.
    for error in unknown_operands(remarks["ops"], named):
        raise error
    _require_a_run(conditions, patterns)
    if remarks.get("falls_back") and (faults := [k for k in ("miscomputes", "warns", "exact_below") if remarks.get(k)]):
        raise InputError(f"A node that falls back is computed right, so falls_back cannot stand with {faults[0]}.")
    return Restriction(conditions=conditions, **remarks)


def _require_a_run(conditions: Mapping[str, Any], patterns: list[Pattern]) -> None:
    if "tangled" in conditions and not patterns:
        raise InputError("The key 'tangled' is about the nodes that fed_by or pattern names, so it needs one of them.")
    for op, expression in conditions.get("feeder_when", {}).items():
        if not any(op in each.kinds for each in patterns):
            raise InputError(f"feeder_when names {op!r}, which is not in fed_by or pattern.")
        for error in unknown_operands((op,), expression.operands):
            raise error


def unknown_operands(ops: tuple[str, ...], names: list[str]) -> Iterator[InputError]:
    valid = operand_names(ops) if names else None
    if valid is None:
        return
    lowered = {name.lower() for name in valid}
    for name in names:
        if name.lower() not in lowered and not POSITION.fullmatch(name):
            yield unknown_name(f"operand of {ops[0]} called", name, sorted(valid))
