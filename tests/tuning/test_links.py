"""The tuner's trial of layers as one kernel and apart."""

import json

import pytest
from blocks import kernels
from oracle import assert_close, inverted_residual, oracle

import tvm_acl_fusion as acl
from tvm_acl_fusion.tuning import tuner
from tvm_acl_fusion.tuning.model_timing import ModelTiming


@pytest.mark.parametrize(
    ("size", "seconds_in_a_chain", "count", "kept"),
    [(8, 0.5, 2, True), (8, 0.99, 4, False), (8, 2, 4, False), (64, 2, 4, True)],
)
def test_the_faster_way_is_recorded_and_applied(size, seconds_in_a_chain, count, kept, tmp_path, monkeypatch):
    def time_models(connection, models, tasks, *others):
        timings = []
        for model in models:
            is_chained = [group["kernels"][-1]["name"].startswith("chain") for group in model.plan["groups"]]
            groups = [seconds_in_a_chain if x else 1 for x in is_chained]
            timings.append(ModelTiming(sum(groups), dict.fromkeys(tasks, 1), 0, {"y": oracle(*block)[0]}, groups))
        return timings

    block, path = inverted_residual(size), tmp_path / "records.jsonl"
    monkeypatch.setattr(tuner, "time_models", time_models)
    monkeypatch.setattr(tuner.TaskScheduler, "run", lambda self, progress: None)
    result = acl.tune(block[0], records=path, budget=1000)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert result.links == len(lines) and bool(lines) == kept == (result.after < result.before)
    session = acl.InferenceSession(block[0], records=path)
    plan = session.loaded(block[1]).plan
    assert len(kernels(plan)) == count
    assert any("measured" in x["reason"] for group in plan["groups"] for x in group["fusions"]) == kept
    assert_close(session.run(None, block[1])[0], oracle(*block)[0])
