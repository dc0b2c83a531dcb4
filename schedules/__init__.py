"""Kernels: what they compute, how their loops run, and how large their tiles are.

Importing this package, its `vocabulary`, `targets`, `configs` or `methods` generates no code.
"""
