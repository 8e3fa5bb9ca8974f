"""`gptcli --version`: what a bug report needs."""

from collections.abc import Iterator

from gptcli import __version__

_ABSENT = "none, so PyTorch does their work"


def version_lines() -> Iterator[str]:
    """Those that need torch come last, so a broken torch leaves the others."""
    import platform

    yield f"gptcli {__version__}"
    yield f"python             {platform.python_version()}, {platform.system()} {platform.machine()}"

    import torch

    from gptcli import runtime
    from gptcli.engines.select import native_is_built
    from gptcli.kernels import training

    yield f"torch              {torch.__version__}"
    device = runtime.describe_device(runtime.pick_device("auto"), runtime.default_threads())
    yield f"device             {device}"
    inference = _ABSENT
    if native_is_built():
        from gptcli.kernels import _inference

        inference = _inference.usable_kernels()[0]
    yield f"inference kernels  {inference}"
    yield f"training kernels   {training.instruction_sets()[0] if training.extension() else _ABSENT}"
