"""Several ranks compute what one process does."""

import contextlib
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from gptcli.checkpoint.format import save_checkpoint
from gptcli.config.loading import load_config
from gptcli.data.batches import IGNORED, Batch
from gptcli.training.backends.base import micro_batches
from gptcli.training.distributed.ranks import Ranks
from gptcli.training.planning import memory
from tests.support import ROOT, prose, tiny_checkpoint
from tests.training.distributed.rank_cases import CASES, measure
from tests.training.tiny_runs import records_file, text_file

TEAMS = [
    pytest.param((2, "cpu"), id="two"),
    pytest.param((3, "cpu"), id="three", marks=pytest.mark.slow),  # no matrix divides by three
    pytest.param((2, "cuda"), id="two GPUs", marks=pytest.mark.cuda),
]


@pytest.fixture(scope="module", params=TEAMS)
def team(request, tmp_path_factory):
    size, device = request.param
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip("this needs two GPUs")
    folder = tmp_path_factory.mktemp("ranks")
    with contextlib.chdir(folder):
        text_file(sentences=120)
        records_file(
            {"prompt": prose(1, seed), "completion": prose(1, -seed)[: 3 + seed % 30]} for seed in range(80)
        )
        pairs = (
            {"prompt": f"{n}.", "chosen": " The miller"[: 5 + n % 6], "rejected": " At"} for n in range(80)
        )
        records_file(pairs, "pairs.jsonl")
        for family in ("modern", "gpt2"):
            save_checkpoint(folder / family, tiny_checkpoint(family))
        extra = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GPTCLI_CACHE": str(folder / "cache")}
        command = [sys.executable, "-m", "tests.training.distributed.rank_cases"]
        rest = [str(size), (folder / "store").as_uri(), device]
        processes = [
            subprocess.Popen([*command, str(rank), *rest], env=os.environ | extra) for rank in range(size)
        ]
        assert [process.wait(900) for process in processes] == [0] * size
    return folder, device, torch.load(folder / f"results-{size}.pt")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("case", CASES)
def test_ranks_match_one_process(case, parallel, team, monkeypatch):
    folder, device, results = team
    monkeypatch.chdir(folder)
    alone, together = measure(case, Ranks(), device=device), dict(results[case, parallel])
    assert max(gradient.abs().max() for gradient in alone["gradients 1"].values()) > 0.01
    torch.testing.assert_close(together.pop("gradients 1"), alone.pop("gradients 1"), rtol=0, atol=1e-5)
    assert together.pop("validation") == pytest.approx(alone.pop("validation"), abs=1e-5)
    # Adam makes a whole step of a gradient that is only rounding, such as that of the keys' bias.
    torch.testing.assert_close(
        together.pop("weights"),
        alone.pop("weights"),
        rtol=0,
        atol=3e-3 if "tied" in case or "teacher" in case else 1e-4,
    )
    torch.testing.assert_close(together, alone, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("rows", "size"), [(7, 2), (2, 4), (8, 4), (1, 1)])
def test_every_sequence_goes_to_one_rank_and_all_make_as_many_passes(rows, size):
    ids = np.arange(rows * 3).reshape(rows, 3)
    shares = [micro_batches(Batch(ids, ids), 2, 0, Ranks(rank, size)) for rank in range(size)]
    targets = np.concatenate([part.targets.ravel() for share in shares for part in share])
    assert sorted(targets[targets != IGNORED]) == list(range(rows * 3))
    assert len({len(share) for share in shares}) == 1


def test_fsdp_needs_less_memory_with_more_ranks_and_ddp_does_not():
    arch = tiny_checkpoint(layers=64).arch

    def fixed(parallel, ranks, precision="fp32"):
        config = load_config({"train": {"parallel": parallel, "precision": precision}})
        return memory.Footprint(config, arch, torch.device("cpu"), Ranks(size=ranks)).fixed

    assert fixed("fsdp", 16) < fixed("fsdp", 4) / 2 < fixed("fsdp", 1) / 4
    assert fixed("fsdp", 4096, "bf16") > 2 * arch.block_parameters > fixed("fsdp", 4096)
    assert fixed("ddp", 16) == fixed("ddp", 4) > fixed("ddp", 1)
