"""Sequential kernels, such as sorts, which run on the CPU whatever the target. Each serves all sizes."""
