"""Bevel beside its peers. A family is a module with ``PACKAGES`` and ``run(threads, only)``."""
