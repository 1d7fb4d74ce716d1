"""Which passes run, in which order, for the options given."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxfix._pipeline.contract import Library, Pass, When
from onnxfix._pipeline.options import Options, UserPass
from onnxfix._pipeline.user_pass import as_pass
from onnxfix._rewrite.registry import rules
from onnxfix._support.errors import InputError, unknown_name

# In --passes, the whole pipeline.
DEFAULT = "default"


@dataclass(frozen=True)
class Planned:
    """One use of a pass."""

    pass_: Pass
    # The public names that it stands for, or None in the default pipeline.
    chosen: tuple[str, ...] | None = None
    is_users: bool = False


def plan(library: Library, options: Options) -> list[Planned]:
    by_name = _passes_by_name(library)
    _require_known_names(options, [*library.descriptions, *rules().names])
    asked = _asked_names(library, options)
    for name in options.skip:
        if name in asked:
            raise InputError(f"--skip {name} leaves out the pass that another option asks for.")
    items = (DEFAULT,) if options.passes is None else options.passes
    planned: list[Planned] = []
    for item in items:
        if item not in options.skip:
            _add(planned, item, library, options, by_name)
    if DEFAULT not in items:
        for name in asked:
            if name not in items:
                _add_asked(planned, name, by_name[name])
    for each in library.pipeline:
        is_last = bool(planned) and planned[-1].pass_ is each
        if each.when is When.ALWAYS and each.name not in options.skip and not is_last:
            planned.append(Planned(each))
    return planned


def _passes_by_name(library: Library) -> dict[str, Pass]:
    found = {}
    for each in library.pipeline:
        if each.runs_rules:
            found.update(dict.fromkeys(rules().names, each))
        found.update((alias.name, each) for alias in each.aliases)
    # A pass goes before a rule of the same name.
    return found | {each.name: each for each in library.pipeline}


def _require_known_names(options: Options, valid: list[str]) -> None:
    named = [item for item in options.passes or () if not callable(item) and item != DEFAULT]
    for name in (*named, *options.skip):
        if name not in valid:
            raise unknown_name("pass or rule", name, valid)


def _asked_names(library: Library, options: Options) -> list[str]:
    """The passes that options other than --passes need."""
    asked = []
    for each in library.pipeline:
        if each.asked_by(options):
            asked.append(each.name)
        asked += [alias.name for alias in each.aliases if alias.asked_by(options)]
    return asked


def _add(
    planned: list[Planned], item: str | UserPass, library: Library, options: Options, by_name: dict[str, Pass]
) -> None:
    if callable(item):
        planned.append(Planned(as_pass(item), is_users=True))
    elif item == DEFAULT:
        planned += [Planned(each) for each in library.pipeline if _is_in_default(each, options)]
    elif item not in by_name:
        return  # The repair, which has run already.
    elif planned and _can_join(planned[-1], by_name[item]):
        planned[-1] = _joined(planned[-1], item)
    else:
        planned.append(Planned(by_name[item], (item,)))


def _is_in_default(each: Pass, options: Options) -> bool:
    if each.when is When.ON_REQUEST and not each.asked_by(options):
        return False
    return any(name not in options.skip for name in (each.name, *(alias.name for alias in each.aliases)))


def _add_asked(planned: list[Planned], name: str, needed: Pass) -> None:
    """The user gave it no place, so it goes with the last use of its pass, or else at the end."""
    for index in reversed(range(len(planned))):
        if _can_join(planned[index], needed):
            planned[index] = _joined(planned[index], name)
            return
    planned.append(Planned(needed, (name,)))


def _can_join(earlier: Planned, later: Pass) -> bool:
    """The names of one pass are served in one go, since one may need what another does."""
    return earlier.pass_ is later and earlier.chosen is not None and bool(later.aliases or later.runs_rules)


def _joined(planned: Planned, name: str) -> Planned:
    return replace(planned, chosen=(*(planned.chosen or ()), name))
