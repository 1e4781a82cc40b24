"""Every command suggests the nearest flag for one that is mistyped."""

import pytest

from drafthead.heads import UserError
from drafthead.heads import cli as export_head
from drafthead.serve.evaluation import cli as eval_head
from drafthead.serve.http import cli as serve_head
from drafthead.train import cli as train_head


@pytest.mark.parametrize(
    ("command", "arguments", "meant"),
    [
        (train_head, ["demo", "--resum"], "--resume"),
        (train_head, ["--traget", "model"], "--target"),
        (train_head, ["--num_samples=5"], "--num-samples"),
        (train_head, ["-output", "runs/a"], "--output"),
        (eval_head, ["head", "--promts", "file"], "--prompts"),
        (eval_head, ["--min-acc", "2", "head"], "--min-acceptance"),
        (export_head, ["head", "--fromat", "gguf"], "--format"),
        (export_head, ["head", "--push", "me/head"], "--push-to-hub"),
        (export_head, ["head", "--zzzzzz"], None),
    ],
)
def test_a_mistyped_flag_suggests_the_nearest(command, arguments, meant, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.build_parser().parse_command(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert f"Did you mean {meant}?" in line if meant else "Did you mean" not in line


@pytest.mark.parametrize("arguments", [["--api-kye=sesame"], ["--apikey", "sesame"]])
def test_the_server_suggests_a_flag_without_repeating_its_value(arguments):
    with pytest.raises(UserError, match=r"Did you mean --api-key\?") as error:
        serve_head.parse_command(["head", *arguments])
    assert "sesame" not in str(error.value)
