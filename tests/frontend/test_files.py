"""Models as exporters write them, and the ways in which they reach us."""

import numpy as np
import onnx
import pytest
from frontend.onnx_models import assert_same, build, check, free_dimensions, noise, run
from onnx import helper
from oracle import oracle

import tvm_acl_fusion as acl
from tvm_acl_fusion.errors import InputError, ModelError
from tvm_acl_fusion.frontend import import_model, read_model, signature
from tvm_acl_fusion.runtime.signature import TensorSpec

X = {"x": noise(1, 3, 6, 6)}


def conv_model(opset=19):
    return build("c = Conv(x, w) y = Relu(c)", X, {"w": noise(40, 3, 3, 3)}, opset=opset)


def calls(model):
    module = import_model(model).module
    return [binding.value for binding in module["main"].body.blocks[0].bindings[:-1]]


def test_path_bytes_and_proto_are_one_model(tmp_path):
    model = conv_model()
    data = model.SerializeToString()
    path = tmp_path / "model.json"  # The name says nothing about the format.
    path.write_bytes(data)
    assert read_model(path) == read_model(str(path)) == read_model(data) == model
    import_model(read_model(model))
    assert model.SerializeToString() == data


def test_external_data(tmp_path):
    path, weights = tmp_path / "model.onnx", tmp_path / "weights.bin"
    onnx.save(conv_model(), path, save_as_external_data=True, location=weights.name)
    assert_same(run(path, X), oracle(conv_model(), X))
    with pytest.raises(ModelError, match=r"'w' is stored in another file; pass the path"):
        run(path.read_bytes(), X)
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(ModelError, match="external data"):
        run(path, X)
    weights.unlink()
    with pytest.raises(ModelError, match=r"external data.*beside the model"):
        run(path, X)


def test_unreadable_files(tmp_path):
    with pytest.raises(ModelError, match=r"absent\.onnx: No such file.*check the path"):
        read_model(tmp_path / "absent.onnx")
    with pytest.raises(ModelError, match="directory"):
        read_model(tmp_path)
    with pytest.raises(InputError, match=r"a path, bytes, an onnx\.ModelProto"):
        read_model(3)
    data = conv_model().SerializeToString()
    for damaged in [b"<html>Not Found</html>", *(data[:length] for length in range(len(data)))]:
        with pytest.raises(ModelError, match="export or download it again"):
            read_model(damaged)


def test_initializers_listed_as_inputs_are_constants():
    model = conv_model()
    model.graph.input.insert(0, helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, (40, 3, 3, 3)))
    assert [spec.name for spec in signature(model).inputs] == ["x"]
    check(model, X)


def test_shapes_fix_all_free_dimensions_or_some():
    model = free_dimensions(conv_model(), 0)
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_value = -1
    assert signature(model).inputs == (TensorSpec("x", ("size0", 3, 6, None), "float32"),)
    assert import_model(model, {"x": [2, 3, 6, 9]})[1].outputs == (TensorSpec("y", (2, 40, 4, 7), "float32"),)
    assert import_model(model, {"x": [2, None, -1, None]})[1].outputs[0].shape[:3] == (2, 40, 4)
    for shapes, message in [
        ({"z": [1]}, r"'z', but the model's inputs are \['x'\]"),
        ({"x": [1, 3, 6]}, "must have the shape"),
        ({"x": [1, 4, 6, 6]}, "must have the shape"),
        ({"x": [-2, 3, 6, 6]}, "negative size"),
        ({"x": "1x3x6x6"}, "sequence of integers"),
    ]:
        with pytest.raises(InputError, match=message):
            import_model(model, shapes)


@pytest.mark.parametrize("opset", [7, 11, 13, 18, 23])
def test_opsets(opset):
    check(conv_model(opset), X)


def test_names_stay_in_the_signature_and_out_of_the_code(target):
    first, second, output, node = "a/b.0:1", 'é"); 图', "#pragma\n*/", "layer'1 ✓"
    inputs = {second: noise(4), first: noise(3, 4)}
    nodes = [helper.make_node("Sub", [first, second], ["ß"], node), helper.make_node("Log1p", ["ß"], [output])]
    model = build(nodes, inputs, outputs=[output], opset=29)
    module, static, *_ = import_model(model)
    assert [spec.name for spec in static.inputs + static.outputs] == [second, first, output]
    assert [call.span.source_name.name for call in calls(model)] == [node, output]
    assert not any(part in module.script() for part in ("a/b", "图", "pragma", "layer", "ß"))
    with np.errstate(invalid="ignore"):
        assert_same(run(model, inputs, target), [np.log1p(inputs[first] - inputs[second])])


def test_outputs_may_be_inputs_constants_or_the_same(target):
    inputs = {"x": noise(2, 3), "n": np.arange(6).reshape(2, 3), "flag": np.array([True, False, True])}
    nodes = "s = Shape(x) y = Where(flag, n, k) z = Identity(y) more = Greater(n, k)"
    check(build(nodes, inputs, {"k": 2}, ["z", "x", "k", "s", "y", "more"]), inputs, target)


def test_nodes_may_be_unsorted_or_unused():
    model = build("y = Neg(a) unused = Det(x) a = Abs(x)", X)
    assert_same(run(model, X), [-abs(X["x"])])


def test_local_functions():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 19, "own" : 1]>
        g (float[1, 3, 6, 6] x) => (float[1, 3, 6, 6] y) { a = own.Twice<slope=0.3>(x) y = own.Leak(a, a) }
        <domain: "own", opset_import: ["" : 19]>
        Leak <alpha: float = 0.7> (x, low) => (y) { a = LeakyRelu<alpha: float = @alpha>(x) y = Max(a, low) }
        <domain: "own", opset_import: ["" : 19, "own" : 1]>
        Twice <slope> (x) => (y) { a = own.Leak<alpha: float = @slope>(x, x) y = Add(a, x) }
    """)
    check(model, X)


def test_channels_last_between_transposes():
    inputs = {"x": noise(1, 7, 6, 3)}
    nodes = """a = Transpose<perm=[0, 3, 1, 2]>(x) b = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(a, w)
               c = Transpose<perm=[0, 2, 3, 1]>(b) d = Add(c, bias) y = ReduceMean<axes=[1, 2], keepdims=0>(d)"""
    check(build(nodes, inputs, {"w": noise(5, 3, 3, 3), "bias": noise(5)}, opset=13), inputs)


def test_what_patterns_must_see_is_not_opaque():
    nodes = """p = Pad(x, pads) c = Conv<auto_pad="SAME_UPPER">(p, w, b) n = BatchNormalization(c, b, b, b, v)
               r = Clip(n, low, high) s = Sum(r, c, n) u = Resize(s, "", scales) size = Shape<end=2>(u)
               g = GlobalAveragePool(u) f = Reshape(g, size) y = Gemm<transB=1>(f, m, b)"""
    constants = {"pads": [0, 0, 1, 1] * 2, "w": noise(4, 3, 3, 3), "b": noise(4), "v": noise(4) ** 2, "m": noise(4, 4)}
    model = build(nodes, X, constants | {"low": 0.0, "high": 6.0, "scales": [1.0, 1, 2, 2]})
    expected = "nn.pad nn.conv2d add multiply add clip add add image.resize2d mean reshape matmul add"
    assert [call.op.name.removeprefix("relax.") for call in calls(model)] == expected.split()
    check(model, X)


def test_backend_interface():
    node = helper.make_node("Sub", ["a", "b"], ["y"])
    a, b = noise(2, 3), noise(3)
    assert_same(acl.backend.run_node(node, [a, b]), [a - b])
    prepared = acl.backend.prepare(build([node], {"a": a, "b": b}))
    assert_same([prepared.run([a, b])["y"], prepared.run({"b": b, "a": a})[0]], [a - b, a - b])
    assert acl.backend.supports_device("CPU") and not acl.backend.supports_device("CUDA")
    with pytest.raises(InputError, match="takes 2 inputs"):
        prepared.run([a])
