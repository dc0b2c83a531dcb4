"""Runs compiled code on another machine, or in a worker process. Nothing here needs TVM's compiler or `onnx`."""
