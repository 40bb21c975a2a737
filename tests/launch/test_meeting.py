"""Who may join a job, and where a scheduler tells its nodes to meet."""

import os
import signal
import socket
import stat

import psutil
import pytest
from support import command, supervised
from support.processes import wait_until
from support.supervised import notes

from surefoot import SurefootError
from surefoot.group.join import launched_size
from surefoot.launch import gate, nodes, slurm
from surefoot.launch.addresses import Endpoint
from surefoot.launch.layout import Layout
from surefoot.network import LOOPBACK

PLACE = (
    "note(place=[os.environ[n] for n in ('RANK', 'LOCAL_RANK', 'LOCAL_WORLD_SIZE', 'WORLD_SIZE')])"
)


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def variables(monkeypatch):
    return lambda **given: [monkeypatch.setenv(name, str(value)) for name, value in given.items()]


def test_the_secret_is_made_once_and_only_its_user_reads_it(variables):
    first = gate.Pass.of("job")
    assert first == gate.Pass.of("job") and len(first.secret) == 64
    assert stat.S_IMODE(gate.secret_path().stat().st_mode) == 0o600
    assert first.secret.decode() not in repr(first)
    variables(XDG_STATE_HOME=os.devnull)
    with pytest.raises(SurefootError, match="Set SUREFOOT_JOB_SECRET"):
        gate.Pass.of("job")


def test_kubeflows_variables_give_the_layout_and_flags_win(variables):
    variables(PET_NNODES=4, PET_NPROC_PER_NODE=8, PET_NODE_RANK=2)
    variables(PET_MASTER_ADDR="job-0.job", PET_MASTER_PORT=29501)
    assert Layout.of(None) == Layout(8, 4, 4, Endpoint("job-0.job", 29501), order=2)
    variables(PET_RDZV_ENDPOINT="other", PET_NPROC_PER_NODE="cpu")
    assert Layout.of(1, (2, 3)) == Layout(1, 2, 3, Endpoint("other", 29400), order=2)
    assert 1 <= Layout.of(None).nproc <= os.cpu_count()
    with pytest.raises(SurefootError, match="each would train alone"):
        launched_size()


def test_slurms_tasks_know_their_place_on_their_node(variables):
    variables(SLURM_STEP_NUM_TASKS=7, SLURM_STEP_NUM_NODES=4, SLURM_STEP_TASKS_PER_NODE="1,2(x3)")
    variables(SLURM_NODEID=2, SLURM_PROCID=4, SLURM_LOCALID=1, SLURM_GPUS_PER_TASK="h100:4")
    assert slurm.Step.find() == slurm.Step(tasks=7, task=4, local_task=1, local_tasks=2, gpus=4)


def test_a_slurm_task_that_is_its_own_job_counts_its_local_ranks_from_zero(tmp_path):
    env = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "1"}
    env |= {"SLURM_PROCID": "1", "SLURM_LOCALID": "1"}
    supervised.run(tmp_path, PLACE, "--nnodes", 1, env=env).ok()
    assert notes(tmp_path, "place") == [list("0011")]


def test_a_slurm_task_with_another_secret_is_told_so(tmp_path):
    script = supervised.script(tmp_path, "")
    env = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": str(os.getpid())}
    host = command.start("run", script, env=env | {"SUREFOOT_JOB_SECRET": "ours"})
    env |= {"SUREFOOT_JOB_SECRET": "theirs", "SLURM_PROCID": "1", "SLURM_LOCALID": "1"}
    try:
        wait_until(lambda: psutil.Process(host.pid).net_connections())
        refused = command.surefoot("run", script, env=env | {"SUREFOOT_TIMEOUT": "3"})
    finally:
        host.kill()
    assert refused.status == 2 and "the same SUREFOOT_JOB_SECRET" in refused.err


@pytest.mark.parametrize("status", [0, 75])
def test_a_spare_node_ends_as_the_job_does(tmp_path, monkeypatch, status):
    meet = nodes.SeveralNodes.next_rendezvous

    def noted(self):
        (tmp_path / f"met-{os.getpid()}").touch()
        return meet(self)

    monkeypatch.setattr(nodes.SeveralNodes, "next_rendezvous", noted)
    body = f"""
        note(began=True)
        while not os.path.exists(f"{{HERE}}/end"):
            time.sleep(0.02)
        sys.exit({status})
    """
    flags = ("--nnodes", 2, "--rdzv-endpoint", f"{LOOPBACK}:{free_port()}")
    words = ("run", *flags, supervised.script(tmp_path, body))
    jobs = [command.start(*words) for _ in range(2)]
    try:
        wait_until(lambda: len(notes(tmp_path)) == 2)
        batch = {"SLURM_JOB_ID": "1", "ENVIRONMENT": "BATCH", "PATH": str(tmp_path)}
        jobs += [command.start(*words), warned := command.start(*words, env=batch)]
        wait_until(lambda: len(list(tmp_path.glob("met-*"))) == 4)
        # Only the first node may requeue the job, and only once all have saved.
        os.kill(warned.pid, signal.SIGUSR1)
        assert "queue" not in warned.end().err
        (tmp_path / "end").touch()
        assert [job.end().status for job in jobs[:3]] == [status] * 3
    finally:
        for job in jobs:
            job.kill()


def test_the_first_node_says_why_another_has_ended_the_job(tmp_path):
    body = """
        import surefoot
        if RANK:
            raise surefoot.SurefootError("No data here.")
    """
    flags = ("--nnodes", 2, "--rdzv-endpoint", f"{LOOPBACK}:{free_port()}")
    words = ("run", *flags, supervised.script(tmp_path, body))
    for ended in [job.end() for job in [command.start(*words) for _ in range(2)]]:
        assert ended.status == 2 and ended.err.count("Error: No data here.") == 1


def test_two_slurm_jobs_whose_numbers_give_one_port_stay_two(tmp_path):
    script = supervised.script(tmp_path, f"{PLACE}; note(job=os.environ['TORCHELASTIC_RUN_ID'])")
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    tasks = [
        command.start(
            "run",
            script,
            env=step | {"SLURM_JOB_ID": job, "SLURM_PROCID": task, "SLURM_LOCALID": task},
        )
        for task in "01"
        for job in (str(os.getpid()), str(os.getpid() + 750))
    ]
    assert [each.end().status for each in tasks] == [0] * 4
    assert len(set(notes(tmp_path, "job"))) == 2
    assert sorted(notes(tmp_path, "place")) == [list("0022")] * 2 + [list("1122")] * 2


def test_a_name_that_resolves_late_is_waited_for(tmp_path, monkeypatch):
    answers = iter([None, None])
    monkeypatch.setattr(Endpoint, "resolve", lambda _: next(answers, LOOPBACK))
    monkeypatch.setattr(nodes, "_LAST_CALL_SECONDS", 0.1)
    flags = ("--nnodes", "1:2", "--rdzv-endpoint", f"first-pod:{free_port()}")
    assert "Waiting for the name first-pod" in supervised.run(tmp_path, "", *flags).ok().err
