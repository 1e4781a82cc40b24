"""Counts the bytes that a training step allocates, at real shapes, on tensors that hold no data."""

import contextlib
import weakref
from unittest import mock

import torch
import torch.nn.functional as F
from tiny import make_tokenizer
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from drafthead.heads.modules import build_head
from drafthead.train.data.batches import TrainBatch
from drafthead.train.fitting.new_head import new_config
from drafthead.train.fitting.optimizers import build_optimizers, move_moments
from drafthead.train.objectives import build_objective, chunked_loss
from drafthead.train.planning.hardware import Hardware
from drafthead.train.planning.plan import make_plan
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.teacher.transformers_model import TeacherModel

META = torch.device("meta")
_LAYERS = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False}
_LAYERS["max_position_embeddings"] = 40960
LLAMA_8B = AutoConfig.for_model("llama", intermediate_size=14336, num_hidden_layers=32, vocab_size=128256, **_LAYERS)
QWEN3_8B = AutoConfig.for_model("qwen3", intermediate_size=12288, num_hidden_layers=36, vocab_size=151936, **_LAYERS)
_teacher_passes = {}


def plan_on_a_gpu(folder, target, recipe=None, has_data=False, **settings):
    """Return the plan of a run on a GPU, for a target that has this config and no weights."""
    target.save_pretrained(folder / "target")
    make_tokenizer().save_pretrained(folder / "target")
    (folder / "prompts.txt").write_text("a question")
    settings |= {"target": str(folder / "target"), "output": str(folder / "run")}
    if has_data:
        settings["data"] = str(folder / "prompts.txt")
    return make_plan(load_recipe(recipe, settings), Hardware.parse("24GB"))


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class PeakBytes(TorchDispatchMode):
    """Records the peak of the bytes held by the tensors that are created inside it, on devices of one type."""

    def __init__(self, device_type="cpu"):
        super().__init__()
        self.live, self.peak, self.device_type = {}, 0, device_type

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {id(tensor.untyped_storage()) for tensor in tensors_in(args, kwargs)}
        for storage in (each.untyped_storage() for each in tensors_in(result) if each.device.type == self.device_type):
            if id(storage) not in given and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def reading_no_positions():
    """transformers reads the positions on the host to look for packed sequences, which a meta tensor cannot give."""
    return mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)


@contextlib.contextmanager
def _without_data():
    # Every chunk of the loss allocates the same, so two chunks of a GPU's size stand for all of them.
    with (
        mock.patch.object(chunked_loss, "LOGITS_AT_ONCE", 16 * chunked_loss.LOGITS_AT_ONCE),
        mock.patch.object(chunked_loss, "range", lambda *bounds: range(*bounds)[:2], create=True),
        mock.patch.object(torch.Tensor, "nonzero", lambda x, as_tuple: (torch.empty(x.numel(), dtype=torch.long),) * 2),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield


def allocated_bytes(recipe, target, examples, length, low_memory=False):
    """Count the peak of an optimizer step and of a later micro-batch, in bfloat16, without the target's weights.

    The CPU stands for the GPU, and the meta device for the host.
    """
    config, dtype, width = new_config(recipe.head, target), torch.bfloat16, target.hidden_size
    with _without_data():
        teacher = TeacherModel.__new__(TeacherModel)
        matrix = torch.empty(target.vocab_size, width, dtype=dtype)
        vars(teacher).update(device=matrix.device, embedding=matrix, weight=matrix, bias=None, _cap=0, logit_scale=1)
        with PeakBytes() as memory:
            objective = build_objective(build_head(config), teacher, recipe.train, low_memory)
            optimizers = [optimizer for optimizer, _ in build_optimizers(objective.head, recipe, dtype)]
            for parameter in objective.parameters():
                parameter.grad = torch.zeros_like(parameter)
            for optimizer in 2 * optimizers:  # Only the second step starts with all the moments.
                optimizer.step()
            if low_memory:
                move_moments(optimizers, META)
            resident = sum(memory.live.values())
            tokens = torch.empty(examples, length, dtype=torch.long)
            taps = len(config.taps_for(target.num_hidden_layers))
            features = torch.empty(examples, length, taps * width, dtype=dtype)
            batch = TrainBatch(tokens, tokens, features, torch.empty(examples, length, width, dtype=dtype))
            with torch.autocast("cpu", dtype):
                loss, _ = objective(batch, torch.empty(objective.depth))
            loss.backward()
    return max(memory.peak, resident + examples * _teacher_pass_bytes(target, length))


def _teacher_pass_bytes(target, length):
    if (target.model_type, length) not in _teacher_passes:
        with META:
            model = AutoModelForCausalLM.from_config(target, dtype=torch.bfloat16)
        # The meta device has no fused attention, which allocates only its result.
        fused = mock.patch.object(F, "scaled_dot_product_attention", lambda q, *_, **__: torch.empty_like(q))
        tokens = torch.empty(1, length, dtype=torch.long, device=META)
        with fused, reading_no_positions(), torch.no_grad(), PeakBytes("meta") as memory:
            model.model(tokens, output_hidden_states=True, use_cache=False)
        _teacher_passes[target.model_type, length] = memory.peak
    return _teacher_passes[target.model_type, length]
