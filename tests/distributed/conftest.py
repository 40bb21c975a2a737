# These take a second to import. Pay once here, not in every forked process.
import torch.distributed.fsdp
import torch.distributed.tensor  # noqa: F401
