"""Lets a run under ZeRO go on with another number of ranks, through DeepSpeed's universal checkpoints.

A ZeRO checkpoint has one file per rank, with that rank's slice of the weights and moments. DeepSpeed's own converter
joins the slices, and any number of ranks can load the result.
"""

from __future__ import annotations

import logging
import subprocess
import sys
from pathlib import Path
from typing import Any

from ...base.errors import UserError
from ...base.files import atomic
from ..ranks import on_main

logger = logging.getLogger(__name__)
_TAG = "pytorch_model"  # accelerate's name for the folder that DeepSpeed writes
_UNIVERSAL = "universal"


def convert_if_ranks_changed(checkpoint: Path | None, accelerator: Any) -> None:
    """Call this before `accelerator.prepare`, which reads DeepSpeed's config."""
    plugin = accelerator.state.deepspeed_plugin
    if plugin is None or checkpoint is None:
        return
    saved_ranks = on_main(accelerator, lambda: len(list((checkpoint / _TAG).glob("*_optim_states.pt"))))
    if saved_ranks in (0, accelerator.num_processes):  # Loading reports a checkpoint that has no such files.
        return
    on_main(accelerator, lambda: _convert(checkpoint, saved_ranks))
    plugin.deepspeed_config["checkpoint"] = {"load_universal": True}


def folder_to_load(checkpoint: Path, accelerator: Any) -> Path:
    plugin = accelerator.state.deepspeed_plugin
    is_converted = plugin is not None and plugin.deepspeed_config.get("checkpoint", {}).get("load_universal")
    return checkpoint / _UNIVERSAL if is_converted else checkpoint


def _convert(checkpoint: Path, saved_ranks: int) -> None:
    """Run the converter as a process of its own, because it forks workers, which a rank cannot safely do."""
    if (checkpoint / _UNIVERSAL).exists():
        return
    logger.info("Converting %s, which %d ZeRO ranks wrote.", checkpoint, saved_ranks)
    with atomic(checkpoint / _UNIVERSAL) as partial:
        command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
        command += ["--input_folder", str(checkpoint / _TAG), "--output_folder", str(partial / _TAG)]
        command += ["--num_extract_workers", "1", "--num_merge_workers", "1"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
            raise UserError(
                f"DeepSpeed could not convert {checkpoint} for another number of ranks ({cause}). The checkpoint is "
                f"unchanged: add --resume on {saved_ranks} ranks."
            )
