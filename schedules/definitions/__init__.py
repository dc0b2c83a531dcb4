"""What kernels compute, for every back end."""
