"""A device that is not the CPU, for machines that have none.

Meta and fake tensors hold no values, so no whole command can run on them. These tensors are real and stay in
the CPU's memory, but they report another device and obey a GPU's rules. Backward passes are not checked.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE, _CPU = torch.device("mps"), torch.device("cpu")

_MAY_MIX = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "__set__"}
_INDEXING = {"__getitem__", "__setitem__"}


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "is_there", False)


def _put_there(value):
    for tensor in _tensors(value):
        tensor.untyped_storage().is_there = True  # on the storage, so that views and parameters share it
    return value


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _names_it(value):
    return isinstance(value, str | torch.device) and str(value) == str(DEVICE)


class PretendDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.products = 0  # of matrices on the device, to show that the work was done there

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, function.__name__
        if name == "__get__":
            name = getattr(function.__self__, "__name__", name)
        if name in ("device", "is_cpu") and isinstance(arguments[0], Tensor) and is_there(arguments[0]):
            return DEVICE if name == "device" else False
        if name in ("device", "_parse_to"):
            return function(*arguments, **keywords)

        given = _tensors((arguments, keywords))
        there = any(map(is_there, given))
        if there and name in ("numpy", "__array__"):
            raise TypeError("A tensor on the device cannot become an array.")
        target = _target(name, arguments, keywords)
        if there and target is None and name not in _MAY_MIX:
            if name in _INDEXING and is_there(arguments[0]):  # indices may be on the CPU
                given = _tensors(arguments[2:])
            if any(tensor.ndim and not is_there(tensor) for tensor in given):
                raise RuntimeError(f"{name} got tensors on the device and on the CPU.")
        self.products += there and name in ("linear", "matmul")

        if target is None:
            result = function(*arguments, **keywords)
            return _put_there(result) if there and name not in _MAY_MIX else result
        arguments, keywords = tree_map(lambda each: _CPU if _names_it(each) else each, (arguments, keywords))
        result = function(*arguments, **keywords)
        if _names_it(target) != is_there(result):
            result = result.clone()  # it may share its storage with the tensor that was moved
        return _put_there(result) if _names_it(target) else result


def _target(name, arguments, keywords):
    """The device that a call asks for, if it does."""
    if name == "cpu":
        return _CPU
    for value in (keywords.get("device"), *(arguments[1:2] if name in ("to", "type_as") else ())):
        if isinstance(value, Tensor):
            return DEVICE if is_there(value) else value.device
        if isinstance(value, str | torch.device):
            return value
    return None
