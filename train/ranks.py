"""Starting accelerate: one process, DDP or DeepSpeed ZeRO, on GPUs or CPUs."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch

from ..base.errors import UserError
from .recipe import Recipe

T = TypeVar("T")
PATIENCE = timedelta(hours=12)  # ranks wait for each other while replies are written


def start_accelerator(recipe: Recipe, dtype: torch.dtype) -> Any:
    from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs, PartialState
    from accelerate.state import AcceleratorState
    from accelerate.utils import GradientAccumulationPlugin

    AcceleratorState._reset_state()  # it is a singleton, and an earlier run in this process may have other settings
    cpu, plugin = not torch.cuda.is_available(), None
    if recipe.deepspeed.stage:
        if importlib.util.find_spec("deepspeed") is None:
            raise UserError("deepspeed.stage needs DeepSpeed: pip install deepspeed ninja")
        if "WORLD_SIZE" not in os.environ or (cpu and os.environ["WORLD_SIZE"] == "1"):
            raise UserError("deepspeed.stage needs several ranks: torchrun --nproc-per-node N -m drafthead.train ...")
        os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # DeepSpeed looks there for ninja
        os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)  # the recipe overrules a launch config's DeepSpeed keys
        plugin = DeepSpeedPlugin(hf_ds_config=_deepspeed_config(recipe), zero3_init_flag=False)
    elif os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        raise UserError("the launcher turns DeepSpeed on, but the recipe does not. Add deepspeed.stage=2 or 3.")
    if cpu:
        PartialState(cpu=True, timeout=PATIENCE)  # otherwise each CPU rank believes that it is alone
    mixed = not cpu and dtype != torch.float32 and torch.cuda.is_bf16_supported(including_emulation=False)
    return Accelerator(
        mixed_precision="bf16" if mixed else "no",
        deepspeed_plugin=plugin,
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=recipe.train.gradient_accumulation_steps),
        log_with=None if recipe.wandb.mode == "disabled" else "wandb",
        kwargs_handlers=[InitProcessGroupKwargs(timeout=PATIENCE)],
    )


def _deepspeed_config(recipe: Recipe) -> dict[str, Any]:
    return {
        "zero_optimization": {"stage": recipe.deepspeed.stage, "stage3_gather_16bit_weights_on_model_save": True},
        "train_micro_batch_size_per_gpu": 1,  # unused: the loss is already divided by the global token count
        "gradient_accumulation_steps": recipe.train.gradient_accumulation_steps,
        "gradient_clipping": recipe.train.max_grad_norm,
    }


def on_main(accelerator: Any, action: Callable[[], T]) -> T:
    """Run `action` on the first rank while the others wait. All get its result, or its error."""
    from accelerate.utils import broadcast_object_list

    if accelerator.num_processes == 1:
        return action()
    outcome: list[Any] = [None, None]
    if accelerator.is_main_process:
        try:
            outcome[0] = action()
        except (UserError, OSError) as error:
            outcome[1] = str(error)
    broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise UserError(outcome[1])
    return outcome[0]


def total(accelerator: Any, values: torch.Tensor) -> torch.Tensor:
    """The sum over ranks."""
    if accelerator.num_processes > 1:
        torch.distributed.all_reduce(values)
    return values
