"""Opt-in: code that we did not write loads our export. SPECULATORS_PYTHON names a Python with `speculators`."""

import os
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import make_head, make_target
from unrolling import unroll

from drafthead.heads import export_head, load_head

THEIR_SIDE = """
import torch
from safetensors.torch import load_file, save_file
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

config = Eagle3SpeculatorConfig.from_pretrained("export")
config.transformer_layer_config._attn_implementation = "eager"
model, given, logits = Eagle3DraftModel.from_pretrained("export", config=config).float(), load_file("inputs"), []
model.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output[0]))
with torch.no_grad():
    model(given["features"], given["tokens"].roll(-1, 1), torch.zeros_like(given["tokens"]), ttt_steps=3)
save_file({"logits": torch.stack(logits), "ids": model.d2t + torch.arange(len(model.d2t))}, "outputs")
model.save_pretrained("theirs")
"""


@pytest.mark.skipif("SPECULATORS_PYTHON" not in os.environ, reason="opt-in: set SPECULATORS_PYTHON")
@pytest.mark.parametrize(
    "flags", [{"fc_norm": True}, {"norm_before_fc": True, "norm_before_residual": True, "norm_output": True}]
)
def test_speculators_computes_the_same_draft_logits(tmp_path, flags):
    target, rope = make_target(tmp_path / "target", num_hidden_layers=9), {"rope_type": "default", "rope_theta": 300.0}
    head = make_head(target=target, taps=[2, 4, 6], num_q_heads=4, num_kv_heads=2, rope_parameters=rope, **flags)
    export_head(head, "speculators", tmp_path / "export")
    tokens, features = torch.randint(259, (1, 16)), torch.randn(1, 16, 120)
    save_file({"tokens": tokens, "features": features}, tmp_path / "inputs")
    command = [os.path.abspath(os.environ["SPECULATORS_PYTHON"]), "-c", THEIR_SIDE]
    eager = os.environ | {"TORCH_COMPILE_DISABLE": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=eager, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    theirs, embedding = (
        load_file(tmp_path / "outputs"),
        load_file(f"{target}/model.safetensors")["model.embed_tokens.weight"],
    )
    for ours in (head, load_head(tmp_path / "theirs")):
        logits = torch.cat([ours.lm_head(readout) for readout in unroll(ours, embedding, tokens, features, 3)])
        torch.testing.assert_close(theirs["logits"][:, :-3], logits[:, :-3], atol=1e-4, rtol=0)
        assert torch.equal(theirs["ids"], ours.token_ids)
