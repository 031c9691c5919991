"""The bucket planner, and the adaptive gradient sync that measures the link for it."""

import signal
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from support import command_on_ranks, saved, signalled, tiny_flags, train_on_ranks

from dali_imagenet.distributed.planner import LinearCost, Link, MergeProblem, SendMethod


def problem_of(sizes, ready, latency, per_byte, densities=(1,), load=0.0, selection=(0, 0)):
    sizes, line = np.array(sizes), LinearCost(latency, per_byte)
    methods = [
        SendMethod(
            d,
            LinearCost(*selection) if d < 1 else LinearCost(),
            sizes * (8 * d if d < 1 else 4),
            gathers=d < 1,
        )
        for d in densities
    ]
    return MergeProblem(
        np.array(ready, float),
        sizes,
        Link(2, line, line, *[LinearCost(load * latency, load * per_byte)] * 2),
        methods,
    )


def test_a_prediction_worked_by_hand():
    problem = problem_of([1, 2, 1], [1, 2, 20], latency=1, per_byte=0.5, densities=[0.5], selection=(1, 0))
    # Ready at 2, 4 and 23 with selection; on the link for 3, 5 and 3.
    assert [problem.predict(ends)[0] for ends in ([1, 2, 3], [2, 3], [3])] == [26, 25, 30]
    assert problem.best_ends() == [2, 3]


@pytest.mark.parametrize("densities", [(1,), (0.01,), (1, 0.1, 0.001)])
def test_the_planner_equals_brute_force(densities):
    random, lengths = np.random.default_rng(0), set()
    for _ in range(40):
        count = random.integers(1, 9)
        problem = problem_of(
            10 ** random.uniform(1, 6, count),
            np.cumsum(random.exponential(0.01, count)),
            10 ** random.uniform(-5, -1.5),
            10 ** random.uniform(-9, -6) / densities[0],
            densities,
            random.choice([0, 0.3, 1]),
            10 ** random.uniform([-5, -9], [-2, -7]),
        )
        merges = [[*cuts, count] for some in range(count) for cuts in combinations(range(1, count), some)]
        best = problem.best_ends()
        assert problem.predict(best)[0] == pytest.approx(
            min(problem.predict(ends)[0] for ends in merges), abs=1e-9
        )
        lengths.add(len(best))
    assert len(lengths) > 3


def test_auto_is_dense_on_a_fast_link_sparse_on_a_slow_one_and_dense_for_small_buckets():
    def densities(per_byte):
        problem = problem_of([100, 10**7], [0, 1], 1e-4, per_byte, (1, 0.1, 0.001), selection=(1e-3, 2e-9))
        return [method.density for method in problem.predict([1, 2])[1]]

    assert (densities(1e-10), densities(1e-7)) == ([1, 1], [1, 0.001])


def test_at_scale_an_all_reduce_levels_off_and_an_all_gather_does_not():
    for density, growth in ((1, 2 * 1023 / 1024), (0.001, 1023)):
        problem = problem_of([1000], [0], 0, 1e-6, [density])
        scaled = replace(problem, link=problem.link.among(1024))
        assert scaled.predict([1])[0] == pytest.approx(growth * problem.predict([1])[0])


@pytest.mark.slow
def test_all_ranks_use_one_plan_and_a_resumed_run_keeps_it(data):
    flags = tiny_flags(
        data, "run", "-a", "resnet20", "-b", 2, "--density", 0.1, "--merge", "adaptive", "--fp16"
    )
    flags += ["--resume", "auto", "--lr", 0.01, "--crop-size", 8]
    assert command_on_ranks(2, signal.SIGTERM, 17, *flags, function=signalled)[0] == [143] * 2
    plan = saved("run")["ranks"][0]["sync"]["plan"]
    assert plan == saved("run")["ranks"][1]["sync"]["plan"] and plan["buckets"][0][0].startswith("classifier")
    train_on_ranks(3, *flags, "--epochs", 3)
    assert [rank["sync"]["plan"] for rank in saved("run")["ranks"].values()] == [plan] * 3
