"""Probes: inputs at the edges, on which a wrong rewrite of a region shows."""
