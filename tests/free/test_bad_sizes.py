"""A size that a model cannot take is refused by name, and the session stays usable."""

import gc
import logging
import weakref

import numpy as np
import onnx
import pytest
from free.models import check_feeds, feeds_for, from_file, image, ints
from oracle import Net, residual_block

import tvm_acl_fusion as acl
from tvm_acl_fusion.api import variants


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize("kind", ["Conv", "MaxPool"])
def test_smaller_than_a_window(target, kind):
    net = Net()
    weights = [net.random(4, 3, 5, 5)] * (kind == "Conv")
    model = net.model(getattr(net, kind)(image(net, 3), *weights, kernel_shape=[5, 5], name='the "first" 層'))
    session = from_file(model, target)
    with pytest.raises(acl.InputError, match=rf"""{kind} node 'the "first" 層'.*window.*'x'.*1, 3, 9, 3"""):
        session.run(None, {"x": zeros(1, 3, 9, 3)})
    check_feeds(session, model, feeds_for(session, 1, 5, 5))


def test_inputs_that_disagree_on_a_symbol(target):
    net = Net()
    a, b = (net.input(2, 3, name=name, declared=["rows", 3]) for name in "ab")
    session = from_file(model := net.model(net.Add(a, b)), target)
    with pytest.raises(acl.InputError, match=r"(?=.*'a')(?=.*'b').*rows"):
        session.run(None, {"a": zeros(2, 3), "b": zeros(4, 3)})
    check_feeds(session, model, net.feeds)


def test_sizes_that_do_not_broadcast(target):
    net = Net()
    a, b = (net.input(2, 3, name=name, declared=[None, 3]) for name in "ab")
    session = from_file(model := net.model(net.Add(a, b, name="sum")), target)
    with pytest.raises(acl.InputError, match="Add node 'sum'"):
        session.run(None, {"a": zeros(2, 3), "b": zeros(4, 3)})
    for first, second in [(1, 4), (4, 1), (3, 3)]:
        check_feeds(session, model, {"a": net.random(first, 3), "b": net.random(second, 3)})


def test_a_skip_connection_of_another_size(target):
    net = Net()
    x = image(net, 4)
    grown = net.ConvTranspose(net.conv(x, 4, 4, strides=[2, 2]), net.random(4, 4, 2, 2), strides=[2, 2])
    session = from_file(model := net.model(net.Concat(x, grown, axis=1, name="skip")), target)
    with pytest.raises(acl.InputError, match="Concat node 'skip'"):
        session.run(None, feeds_for(session, 1, 6, 7))
    check_feeds(session, model, feeds_for(session, 1, 6, 8))


def test_a_reshape_that_does_not_divide(target):
    net = Net()
    model = net.model(net.Neg(net.Reshape(image(net, 3), ints(-1, 4), name="rows")))
    session = from_file(model, target)
    with pytest.raises(acl.InputError, match="Reshape node 'rows'"):
        session.run(None, feeds_for(session, 1, 3, 5))
    check_feeds(session, model, feeds_for(session, 2, 2, 5))


def test_more_elements_than_an_index_can_hold(target):
    net = Net()
    x = net.input(3, 1, declared=["n", 1])
    model = net.model(net.ReduceSum(net.Mul(x, net.Transpose(x), name="outer")))
    session = from_file(model, target)
    with pytest.raises(acl.InputError, match=r"Mul node 'outer'.*elements"):
        session.run(None, {"x": zeros(50_000, 1)})
    check_feeds(session, model, net.feeds)


def test_a_refusal_looks_inside_subgraphs():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17]>
        g (float[n, 2, 2] x, bool c) => (float[n] y) {
            y = If(c) <then_branch = a () => (t) { t = Det(x) }, else_branch = b () => (e) { e = HannWindow(k) }>
            k = Size(x)
        }
    """)
    with pytest.raises(acl.ModelError, match=r"(?s)(?=.*Det node 't')(?=.*HannWindow node 'e')"):
        acl.compile(model)


def squeezing():
    """The rank after a Squeeze without axes depends on the sizes."""
    net = Net()
    return net.model(net.Squeeze(net.conv(image(net, 3), 3, 32, pads=[0] * 4), name="drop"))


def test_a_session_specialises_what_cannot_stay_free(target, monkeypatch, caplog):
    monkeypatch.setattr(variants, "VARIANTS_KEPT", 2)
    model, loaded = squeezing(), []
    with caplog.at_level(logging.WARNING, "tvm_acl_fusion"):
        session = acl.InferenceSession(model, target)
        for size in [(1, 4, 5), (2, 6, 3), (1, 4, 5), (1, 3, 3)]:
            check_feeds(session, model, feeds := feeds_for(session, *size))
            loaded.append(weakref.ref(session.loaded(feeds)))
    gc.collect()
    assert loaded[0]() is loaded[2]() is not None and loaded[1]() is None
    assert len(caplog.messages) == 1 and "Squeeze node 'drop'" in caplog.messages[0]


def test_specialised_variants_share_their_weights():
    session = acl.InferenceSession(squeezing())
    first, second = (session.loaded(feeds_for(session, 1, 20, width)).packed_params for width in (20, 22))
    assert len(first) and all(a.same_as(b) for a, b in zip(first, second, strict=True))


def test_the_hint_is_a_shape_that_fits():
    net = Net()
    flat = net.Gemm(net.Flatten(net.conv(image(net, 3), 3, 2, strides=[2, 2])), net.random(2 * 16 * 16, 5))
    with pytest.raises(acl.InputError, match=r"Squeeze node.*--shape x:1x3x32x32"):
        acl.compile(net.model(net.Squeeze(flat)))


def test_a_volume_too_large_at_the_default_typical_size_still_runs():
    net = Net()
    model = net.model(net.Squeeze(net.Neg(net.input(1, 2, 3, 4, 5, declared=list("abcde")))))
    check_feeds(acl.InferenceSession(model), model, net.feeds)


def test_an_input_with_an_initializer_may_be_fed(target):
    model, feeds = residual_block(declared=["N", 3, "H", "W"])
    weights = model.graph.initializer[0]
    model.graph.input.append(onnx.helper.make_tensor_value_info(weights.name, weights.data_type, weights.dims))
    session = acl.InferenceSession(model, target)
    assert [spec.name for spec in session.get_inputs()] == ["x"]
    assert [spec.name for spec in session.get_overridable_initializers()] == [weights.name]
    for seed in (1, 2):
        check_feeds(session, model, feeds_for(session, seed, 4, 5) | {weights.name: Net(seed).random(*weights.dims)})
    check_feeds(session, model, feeds)
    with pytest.raises(acl.InputError, match=weights.name):
        from_file(model, target).run(None, feeds | {weights.name: zeros(*weights.dims)})


def test_a_variant_shares_its_weights_with_the_main_model():
    net = Net()
    offset = net.constant(net.random(8, 1, 1))
    model = net.model(net.Add(net.conv(net.input(1, 3, 5, 5), 3, 8, bias=False), offset))
    model.graph.input.append(onnx.helper.make_tensor_value_info(offset, onnx.TensorProto.FLOAT, (8, 1, 1)))
    session = acl.InferenceSession(model)
    main, variant = (session.loaded(net.feeds | more) for more in ({}, {offset: net.random(8, 1, 1)}))
    assert main is not variant and any(a.same_as(b) for a in main.packed_params for b in variant.packed_params)
