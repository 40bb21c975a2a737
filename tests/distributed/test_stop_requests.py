"""What the processes agree on at every step, and one that never answers."""

import random
import sys
import time

import pytest
import torch
from support.distributed import Job, on_ranks
from support.processes import die, wait_until

import surefoot
from surefoot.group import join


def test_every_process_gets_every_answer(tmp_path):
    chance = random.Random(0)
    flags = [[chance.random() < 0.2 for _ in range(3)] for _ in range(600)]

    def work(rank):
        group, answers = join(), []
        for number, row in enumerate(flags):
            if number % 50 == rank:
                time.sleep(0.01)
            answers.append(group.any(row[rank]))
        return answers

    assert on_ranks(3, tmp_path, work) == [list(map(any, flags))] * 3


def looping(folder, each_step, **options):
    def work(rank):
        with surefoot.Run(folder, {"x": torch.zeros(1)}, progress=False, **options) as run:
            for step in run.steps(50):
                each_step(run, rank, step)
        return run.step

    return work


def test_one_process_stops_all_after_the_same_step(tmp_path):
    def each_step(run, rank, step):
        if (rank, step) == (2, 6):
            time.sleep(0.6)
            run.stop()

    assert on_ranks(3, tmp_path, looping(tmp_path / "run", each_step)) == [7] * 3


@pytest.mark.parametrize(
    ("victim", "fault", "options", "said"),
    [
        (1, die, {}, "Rank 1 has died"),
        (0, die, {}, "Rank 0"),
        (2, sys.exit, {}, "Rank 2 has died, exited"),
        (1, lambda: time.sleep(600), {"watchdog": 4}, "Rank 1 has kept the others waiting"),
    ],
    ids=["dies", "the first dies", "exits", "hangs"],
)
def test_a_process_that_never_answers_is_named(tmp_path, victim, fault, options, said):
    def each_step(run, rank, step):
        if (rank, step) == (victim, 3):
            fault()

    job = Job(3, tmp_path, looping(tmp_path / "run", each_step, **options))
    others = [rank for rank in range(3) if rank != victim]
    try:
        wait_until(lambda: all(job.children[rank].poll() is not None for rank in others), 60)
    finally:
        job.kill()
    for rank in others:
        assert job.children[rank].status == 1 and said in job.output(rank), job.output()
