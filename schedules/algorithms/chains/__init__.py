"""Consecutive layers as one kernel."""
