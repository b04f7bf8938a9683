"""Bevel beside its peers. Each family is a module with a ``FAMILY``: see ``bench.plan.Family``."""
