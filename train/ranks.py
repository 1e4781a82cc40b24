"""Running on one process or several, with DDP or DeepSpeed ZeRO, on GPUs or CPUs. accelerate does the work."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch

from ..base.errors import UserError
from ..base.hardware import free_memory
from .recipe import Recipe

T = TypeVar("T")
RANK_TIMEOUT = timedelta(hours=12)  # Ranks wait for each other while they generate text.
MIN_BFLOAT16_WIDTH = 256  # On a CPU, the casts would cost a narrower head more time than they save.


def matmul_dtype(recipe: Recipe, device: torch.device, target_dtype: torch.dtype, width: int = 0) -> torch.dtype:
    """Return the dtype of the matmuls that train a head of hidden size `width`. Its weights stay in float32."""
    if device.type == "cpu" and recipe.deepspeed.stage:
        return torch.float32
    if recipe.train.precision != "auto":
        return getattr(torch, recipe.train.precision)
    if device.type == "cpu":
        is_faster = width >= MIN_BFLOAT16_WIDTH and torch.cpu._is_avx512_bf16_supported()
    else:
        is_faster = target_dtype != torch.float32 and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_faster else torch.float32


def start_accelerator(recipe: Recipe, dtype: torch.dtype) -> Any:
    from accelerate import Accelerator, InitProcessGroupKwargs, PartialState
    from accelerate.state import AcceleratorState
    from accelerate.utils import GradientAccumulationPlugin
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    AcceleratorState._reset_state()  # It is a singleton, which an earlier run may have left with other settings.
    on_cpu = not torch.cuda.is_available()
    plugin = _deepspeed_plugin(recipe, on_cpu)
    if on_cpu:
        PartialState(cpu=True, timeout=RANK_TIMEOUT)  # Without this, each CPU rank would run as if it were alone.
    mixed = not on_cpu and matmul_dtype(recipe, torch.device("cuda"), dtype) == torch.bfloat16
    accelerator = Accelerator(
        mixed_precision="bf16" if mixed else "no",
        deepspeed_plugin=plugin,
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=recipe.train.gradient_accumulation_steps),
        kwargs_handlers=[InitProcessGroupKwargs(timeout=RANK_TIMEOUT)],
    )
    # Under ZeRO-3, accelerate has transformers split every model that it loads, despite zero3_init_flag=False.
    unset_hf_deepspeed_config()
    return accelerator


def _deepspeed_plugin(recipe: Recipe, on_cpu: bool) -> Any:
    from accelerate import DeepSpeedPlugin

    if not recipe.deepspeed.stage:
        if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
            raise UserError("the launcher turns DeepSpeed on, but the recipe does not. Add deepspeed.stage=2 or 3.")
        return None
    if importlib.util.find_spec("deepspeed") is None:
        raise UserError("deepspeed.stage needs DeepSpeed: pip install deepspeed ninja")
    if "WORLD_SIZE" not in os.environ or (on_cpu and os.environ["WORLD_SIZE"] == "1"):
        raise UserError("deepspeed.stage needs several ranks: torchrun --nproc-per-node N -m drafthead.train ...")
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # DeepSpeed looks for ninja on the PATH.
    os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)  # The recipe overrides a launch config's DeepSpeed keys.
    config = {
        "zero_optimization": {"stage": recipe.deepspeed.stage, "stage3_gather_16bit_weights_on_model_save": True},
        "train_micro_batch_size_per_gpu": 1,  # This has no effect: the loss is divided by the global token count.
        "gradient_accumulation_steps": recipe.train.gradient_accumulation_steps,
        "gradient_clipping": recipe.train.max_grad_norm,
    }
    return DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)


def set_micro_batches(accelerator: Any, count: int) -> None:
    """Set the number of micro-batches into which each rank cuts a step. Call this before `accelerator.prepare`."""
    accelerator.gradient_accumulation_steps = count
    if (plugin := accelerator.state.deepspeed_plugin) is not None:
        plugin.deepspeed_config["gradient_accumulation_steps"] = count


def free_memory_per_rank(accelerator: Any) -> int:
    """Return the least free memory that any rank has, so that all ranks make the same choices."""
    from accelerate.utils import gather_object

    free = free_memory(accelerator.device)
    if accelerator.device.type == "cpu":
        free //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(gather_object([free]))


def on_main(accelerator: Any, action: Callable[[], T]) -> T:
    """Run `action` on the first rank while the others wait. Every rank gets its result or its error."""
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


def sum_over_ranks(accelerator: Any, values: torch.Tensor) -> torch.Tensor:
    if accelerator.num_processes > 1:
        torch.distributed.all_reduce(values)
    return values
