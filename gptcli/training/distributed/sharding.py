"""Sharded tensors. Under FSDP a weight is a DTensor, of which each rank holds some rows.

Every function here also takes plain tensors. DTensor is not imported, as that would add a second to
the start of every run.
"""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, in place."""
    return cast(Any, tensor).to_local() if is_sharded(tensor) else tensor


def like(rows: Tensor, weight: Tensor) -> Tensor:
    """The inverse of `local`, for a tensor of the shape of `weight`."""
    if not is_sharded(weight):
        return rows
    sharded = cast(Any, weight)
    return sharded.from_local(
        rows, sharded.device_mesh, sharded.placements, shape=weight.shape, stride=weight.stride()
    )


def whole(tensor: Tensor) -> Tensor:
    """The tensor with all its rows. Every rank has to call this."""
    return cast(Any, tensor).full_tensor() if is_sharded(tensor) else tensor


def own_rows(full: Tensor, weight: Tensor) -> Tensor:
    """The rows of `full` that this rank holds of `weight`."""
    if not is_sharded(weight):
        return full
    mesh = cast(Any, weight).device_mesh
    rows = -(-len(full) // mesh.size())  # the last ranks may get fewer, or none
    return full[mesh.get_local_rank() * rows :][:rows]


def norm(tensors: list[Tensor]) -> Tensor:
    """The Euclidean norm of all the tensors together. Every rank has to call this."""
    own = torch.stack(torch._foreach_norm([local(tensor) for tensor in tensors])).norm()
    if not is_sharded(tensors[0]):
        return own
    torch.distributed.all_reduce(own.square_(), group=cast(Any, tensors[0]).device_mesh.get_group())
    return own.sqrt_()


def gathered(tensors: dict[str, Tensor], *, keep: bool) -> dict[str, Tensor]:
    """Whole tensors on the CPU, for the rank that will `keep` them. Every rank has to call this."""
    pairs = ((name, whole(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.cpu() for name, tensor in pairs if keep}


def load(tensors: dict[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """The inverse of `gathered`, at any number of ranks."""
    for name, tensor in tensors.items():
        local(tensor.detach()).copy_(own_rows(saved[name], tensor))
