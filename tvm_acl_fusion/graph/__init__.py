"""Operator graphs, the rules for fusing them, and the workloads that they lower to."""
