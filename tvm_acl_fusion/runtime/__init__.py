"""Loads and runs compiled models. Nothing here needs TVM's compiler library or `onnx`."""
