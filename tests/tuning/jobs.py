"""Small models and small spaces, which a tuner exhausts long before its budget ends."""

import json
from collections import Counter
from dataclasses import replace

from oracle import Net, assert_close, oracle

import tvm_acl_fusion as acl
from tvm_acl_fusion.graph import lowering
from tvm_acl_fusion.schedules import registry
from tvm_acl_fusion.tuning import task

BUDGET = 600


def one_conv():
    net = Net()
    return net.model(net.Relu(net.conv(net.input(1, 8, 9, 9), 8, 16))), net.feeds


def lines(path):
    """The whole ones."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def m0_by_status(path, status):
    return [line["choices"][0]["config"]["m0"] for line in lines(path) if line["status"] == status]


def m0_of(config):
    """None for the config of a packing kernel."""
    return config.fields()["m0"] if hasattr(config, "fields") else None


def with_m0(problem, target, m0, method="direct"):
    if not problem.op or not problem.op.has_weights:
        return registry.default_choice(problem, target, None)
    algorithm, config = registry.default_choice(problem, target, method)
    return registry.Choice(
        algorithm, replace(config, m0=m0, n0=getattr(target, "lanes", config.n0))
    )  # one vector fits any m0


def first_of_each_method(monkeypatch, count, methods=None):
    def space(problem, target):
        seen, kept = Counter(), []
        for choice in registry.search_space(problem, target):
            seen[method := choice.algorithm.method] += 1
            if seen[method] <= count and method in list(seen)[:methods]:
                kept.append(choice)
        return kept

    monkeypatch.setattr(task, "search_space", space)


def only_m0(monkeypatch, *values):
    """The default is direct with an m0 of 8, and the candidates are the same with these."""
    monkeypatch.setenv("TVM_ACL_FUSION_CACHE", "/dev/null/none")  # other tests must not get these kernels
    monkeypatch.setattr(lowering, "default_choice", lambda problem, target, method: with_m0(problem, target, 8))
    monkeypatch.setattr(
        task,
        "search_space",
        lambda problem, target: [with_m0(problem, target, m0) for m0 in dict.fromkeys([*values, 8])],
    )


def check_tuned(model, feeds, target, path):
    """Asserts that the model is right with the records, and returns its plan."""
    compiled = acl.compile(model, target, records=path)
    for actual, expected in zip(acl.InferenceSession(compiled).run(None, feeds), oracle(model, feeds), strict=True):
        assert_close(actual, expected)
    assert all(group["tuned"] for group in compiled.plan["groups"] if group["config"])
    return compiled.plan
