"""Whether a repair asks the real runtime unbidden, and what it says if it does not."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence

from onnxfix._pipeline.options import Options, flag_words
from onnxfix._report.confirmation import Unconfirmed
from onnxfix._runtimes import at_hand
from onnxfix._targets.target import Target


def is_wanted(options: Options, target: Target) -> bool:
    """Whether there is a runtime to ask, and the user has not said no."""
    is_off = options.no_confirm or os.environ.get("ONNXFIX_NO_CONFIRM", "0") not in ("", "0")
    return not is_off and at_hand.has_own_runtime(target)


def is_by_default(options: Options, target: Target) -> bool:
    """Not where the user wants no runs, where a plugin would be missing, or where a retry would call their function."""
    has_function = any(callable(each) for each in options.passes or ())
    return not (options.no_verify or options.allow_op or has_function) and at_hand.is_at_hand(target)


def unconfirmed(options: Options, target: Target, command: Sequence[str], why: str | None = None) -> Unconfirmed:
    """`command` is the command line without its options, if there was one."""
    if target.name.startswith("jetpack:"):
        more = ["--runtime-ssh", "USER@HOST"]
    elif why is None and at_hand.is_at_hand(target):
        more = ["--confirm"]
    else:
        more = ["--runtime-python", "PATH"]
    return Unconfirmed(why, more, shlex.join([*command, *flag_words(options), *more]) if command else None)
