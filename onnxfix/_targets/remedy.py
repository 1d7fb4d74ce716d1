"""Which rewrites may answer an objection."""

from __future__ import annotations

import enum


class Remedies(enum.StrEnum):
    ANY = "any"
    # None that loses precision.
    EXACT = "exact"
    NONE = "none"
