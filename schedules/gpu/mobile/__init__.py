"""Kernels for GPUs whose local memory is ordinary memory, such as Mali and Adreno. Each thread works in registers."""
