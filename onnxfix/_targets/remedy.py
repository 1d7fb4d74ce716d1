"""Which rewrites may answer an objection."""

from __future__ import annotations

import enum


class Remedies(enum.StrEnum):
    """Which rewrites may answer an objection."""

    ANY = "any"
    # None that loses precision.
    EXACT = "exact"
    NONE = "none"
