"""The machine: devices, threads, number formats and memory. Importing this does not import torch."""

import ctypes
import importlib.util
import math
import os
import runpy
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from gptcli.errors import InputError, RunError, notes

if TYPE_CHECKING:
    import torch


_CGROUP = Path("/sys/fs/cgroup")
_ANOTHER_TORCH = "If the driver or card is too old, the README says how to install another build of torch."


def default_threads(processes: int = 1) -> int:
    """The thread count for one of `processes` that share the cores. OMP_NUM_THREADS limits each."""
    limits = [max(usable_cores() // processes, 1)]
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return min(limit for limit in limits if limit > 0)


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """The physical cores that affinity and a container's quota leave us."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, v1
        with suppress(OSError, ValueError):  # no such file, or the word "max"
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
            limits.append(math.ceil(quota / period))
    return min(limit for limit in limits if limit > 0)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Set torch's thread count for a while. If nothing has imported torch, this does not either."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def try_device(device: "torch.device") -> None:
    """Run a tiny computation on the device, and raise if it fails.

    torch counts every card that the driver lists, even if that driver or card is too old for its build.
    """
    import torch

    with warnings.catch_warnings(action="ignore"):  # they only repeat the error, at length
        ones = torch.ones(8, 8, dtype=torch.float32, device=device)
        (ones @ ones).sum().item()


def pick_device(name: str, *, local_rank: int | None = None) -> "torch.device":
    """The device that `--device` names. A GPU is returned only once `try_device` has run on it.

    `auto` is the first CUDA card that works, or else the CPU. It never takes MPS, which is untested.
    With a `local_rank`, `auto` and `cuda` try only that rank's own card.
    """
    import torch

    if name == "cpu":
        return torch.device("cpu")
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    own_card = f"cuda:{local_rank or 0}"
    candidates = [own_card if name == "cuda" else name]
    available = cards + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name == "auto":
        candidates = [card for card in cards if local_rank is None or card == own_card]
    elif candidates[0] not in available:
        cpu_build = name.startswith("cuda") and not cards and torch.version.cuda is None
        reason = " This torch was built without CUDA; the README says how to change that." * cpu_build
        raise InputError(f"There is no device {name} here. Available: {', '.join(available)}.{reason}")
    chosen, failures = "cpu", ""
    for candidate in candidates:
        try:
            try_device(torch.device(candidate))
            chosen = candidate
            break
        except Exception as error:  # torch raises several unrelated types while it starts CUDA
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            failures += f"torch cannot compute on {candidate}: {cause}. "
    if failures and name != "auto":
        raise InputError(f"{failures}Use --device cpu. {_ANOTHER_TORCH}")
    if failures:
        notes.warning(f"{failures}Using {chosen} instead. {_ANOTHER_TORCH}")
    return torch.device(chosen)


def pick_device_name(name: str) -> str:
    """As `pick_device`, but without importing torch when the answer can only be the CPU."""
    if name == "cpu" or (name == "auto" and "torch" not in sys.modules and not may_have_gpu()):
        return "cpu"
    return str(pick_device(name))


def may_have_gpu() -> bool:
    """False only if torch is sure to count no GPU: it was built for none, or no driver reports one."""
    try:
        (package,) = importlib.util.find_spec("torch").submodule_search_locations  # type: ignore[union-attr,misc]
        build = runpy.run_path(os.fspath(Path(package, "version.py")))  # which is a few constants
    except Exception:  # torch is laid out otherwise, so it must answer itself
        return True
    if build.get("hip"):
        return os.name == "nt" or Path("/dev/kfd").exists() or Path("/dev/dxg").exists()  # the last is WSL's
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return bool(build.get("cuda")) and not is_hidden and _may_have_nvidia_card()


def _may_have_nvidia_card() -> bool:
    """Containers and login nodes often have the driver and no card. Any other fault is torch's to explain."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) not in (34, 100)  # CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE


def describe_device(device: "torch.device", threads: int) -> str:
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu, {threads} thread{'s' * (threads > 1)}" if device.type == "cpu" else device.type


def has_bf16(device: "torch.device") -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulating it is far slower than float32."""
    import torch

    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def total_memory(device: "str | torch.device", cgroup: Path = _CGROUP) -> int:
    """The device's memory in bytes, within a container's limit."""
    if str(device).startswith("cuda"):
        import torch

        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int((cgroup / name).read_text()))
    return min(limits)


def release_freed_memory() -> None:
    """Give the system back what glibc has kept of freed blocks. Other C libraries have no such call."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def out_of_memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA has an exception type of its own for this.
        signs = ("out of memory", "can't allocate memory", "not enough memory")
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise RunError(f"Out of memory. {advice}") from error
        raise
