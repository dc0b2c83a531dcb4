"""Finds each layer's fastest method and config on a device, and keeps them as records."""
