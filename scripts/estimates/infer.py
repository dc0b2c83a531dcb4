"""Runs on the emulated board: a warm-up, then one inference on one thread between the marks of trace_plugin.c.

python -m estimates.infer MODEL.{so,onnx,tflite,param} INPUT.npy OUTPUT.npy PRECISION
"""

import os
import sys
from pathlib import Path

import engines
import numpy as np

START_MARK, STOP_MARK = 0o751, 0o752


def ours(model: Path, image: np.ndarray, precision: str) -> engines.Run:
    import tvm_acl_fusion as acl

    session = acl.InferenceSession(model, threads=1)
    feeds = {session.get_inputs()[0].name: image}
    return lambda: session.run(None, feeds)[0]


def onnx_runtime(model: Path, image: np.ndarray, precision: str) -> engines.Run:
    session = engines.onnx_runtime_session(model, threads=1)
    feeds = {session.get_inputs()[0].name: image}
    return lambda: session.run(None, feeds)[0]


def xnnpack(model: Path, image: np.ndarray, precision: str) -> engines.Run:
    """Its input is in its own layout already, and the file sets the precision."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model), num_threads=1)
    interpreter.allocate_tensors()
    source, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
    pixels = np.ascontiguousarray(image.transpose(0, 2, 3, 1))

    def run() -> np.ndarray:
        interpreter.set_tensor(source, pixels)
        interpreter.invoke()
        return interpreter.get_tensor(result)

    return run


def ncnn(model: Path, image: np.ndarray, precision: str) -> engines.Run:
    from ncnn import Mat, Net

    net = Net()
    net.opt.num_threads = 1
    net.opt.use_vulkan_compute = net.opt.use_bf16_storage = False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = precision == "fp16"
    net.load_param(str(model))
    net.load_model(str(model.with_suffix(".bin")))
    pixels = Mat(image[0]).clone()

    def run() -> np.ndarray:
        extractor = net.create_extractor()
        extractor.input("in0", pixels)
        return np.array(extractor.extract("out0")[1])[None]

    return run


def main(model: str, source: str, result: str, precision: str) -> None:
    load = {".so": ours, ".onnx": onnx_runtime, ".tflite": xnnpack, ".param": ncnn}[Path(model).suffix]
    run = load(Path(model), np.load(source), precision)
    run()
    mask = os.umask(START_MARK)
    output = run()
    os.umask(STOP_MARK)
    os.umask(mask)
    np.save(result, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
