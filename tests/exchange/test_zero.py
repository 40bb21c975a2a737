"""SaProt's folder under DeepSpeed, partitioned here as ZeRO does on three processes."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import exchange as ex

import surefoot
from surefoot import SurefootError

RANKS = 3


class LossScaler:
    """Stands for DeepSpeed's classes, which its files pickle."""


def cut(tensors, stage):
    """Each process's flat partition."""
    flat = [tensor.detach().flatten() for tensor in tensors]
    wholes, unit = (flat, RANKS) if stage == 3 else ([torch.cat(flat)], 2 * RANKS)
    padded = [F.pad(each, (0, -len(each) % unit)).chunk(RANKS) for each in wholes]
    return [torch.cat(pieces) for pieces in zip(*padded, strict=True)]


def save(job, folder, stage):
    tagged = folder / "deepspeed_ckpt"
    tagged.mkdir(parents=True)
    names = {p: f"model.{name}" for name, p in job.model.named_parameters()}
    groups, state = [group["params"] for group in job.optimizer.param_groups], job.optimizer.state
    halves = {key: value.half() for key, value in job.model.state_dict().items()}
    engine = {"module": {f"model.{key}": value for key, value in halves.items()}}
    engine["param_shapes"] = [{names[p]: p.shape for p in group} for group in groups]
    for rank in range(RANKS):
        inner = job.optimizer.state_dict() | {"state": {}}
        for index, group in enumerate(groups):
            inner["param_groups"][index]["params"] = [index]
            inner["state"][index] = {"step": torch.tensor(float(job.step))} | {
                key: cut([state[p][key] for p in group], stage)[rank]
                for key in ("exp_avg", "exp_avg_sq")
            }
        flats = [cut(group, stage)[rank] for group in groups]
        zero = {"zero_stage": stage, "partition_count": RANKS, "loss_scaler": LossScaler()}
        if stage == 3:
            zero |= {"fp32_flat_groups": flats, "optimizer_state_dict": inner}
        else:
            zero |= {"single_partition_of_fp32_groups": flats, "base_optimizer_state": inner}
        own = f"zero_pp_rank_{rank}_"
        torch.save({"optimizer_state_dict": zero}, tagged / f"{own}mp_rank_00_optim_states.pt")
        torch.save(engine, tagged / f"{own * (stage == 3)}mp_rank_00_model_states.pt")
    own = {"model": halves, "global_step": math.floor(job.step / 2), "epoch": 0, "best_value": 1}
    torch.save(own | {"lr_scheduler": job.scheduler.state_dict()}, folder / "task.pt")
    return folder


@pytest.mark.parametrize("stage", [2, 3])
def test_the_next_step_equals_plain_pytorchs(tmp_path, stage):
    old = ex.plain(ex.two_groups, steps=3)
    surefoot.import_checkpoint(save(old, tmp_path / "old", stage), tmp_path / "run")
    ex.advance(old, 1)
    new = ex.plain(ex.two_groups, seed=1)
    ex.under_run(tmp_path / "run", new, 4)
    ex.assert_same(new.model, old.model)


@pytest.mark.parametrize(
    ("rank", "content", "message"),
    [(1, None, r"processes \[0, 2\] only"), (2, None, "saved by 3"), (0, b"", "is empty")],
)
def test_a_lost_partition_is_an_error(tmp_path, rank, content, message):
    folder = save(ex.plain(steps=1), tmp_path / "old", 2)
    file = folder / f"deepspeed_ckpt/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(SurefootError, match=message):
        surefoot.import_checkpoint(folder / "task.pt", tmp_path / "run")
