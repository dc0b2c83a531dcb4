"""Random graphs of convs and what stands between them."""

from hypothesis import strategies as st
from oracle import Net

actions = st.tuples(
    st.sampled_from(["conv", "depthwise", "pool", "binary", "unary", "norm", "scale", "concat"]),
    *[st.integers(0, 99)] * 3,
)


def _build(actions, channels, size, extra_output):
    """The model and its inputs. Every tensor has one shape, so that any may meet any other."""
    net = Net(seed=extra_output)
    values = [net.input(1 + size % 2, channels, size, size + 2)]
    for action, i, j, k in actions:
        a, b = values[-1 - i % min(len(values), 2)], values[j % len(values)]
        if action in ("conv", "depthwise"):
            made = net.conv(a, channels, channels, 1 + k % 3 * 2, bool(j % 2), channels if action == "depthwise" else 1)
        elif action == "pool":
            made = (net.MaxPool if k % 2 else net.AveragePool)(a, kernel_shape=[3, 3], pads=[1] * 4)
        elif action == "binary":
            made = getattr(net, ["Add", "Sub", "Mul", "Max"][k % 4])(b, a)
        elif action == "unary":
            made = getattr(net, ["Relu", "Sigmoid", "Tanh", "HardSwish"][k % 4])(a)
        elif action == "norm":
            made = net.batch_norm(a, channels)
        elif action == "scale":
            made = net.Mul(a, net.Sigmoid(net.GlobalAveragePool(b)))
        else:
            made = net.Slice(net.Concat(a, b, axis=1), [k % channels], [k % channels + channels], [1])
        values.append(made)
    return net.model(*dict.fromkeys([values[-1], values[1 + extra_output % len(actions)]])), net.feeds


conv_graphs = st.builds(
    _build, st.lists(actions, min_size=4, max_size=12), st.integers(1, 20), st.integers(1, 9), st.integers(0, 99)
)
