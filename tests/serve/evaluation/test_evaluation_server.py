"""Evaluating a running server, which here is our own on the loopback interface."""

import shlex
import socket
import threading
from dataclasses import replace

import pytest
from changed_targets import changed_target
from tiny import make_head, random_prompts

from drafthead.base.endpoint import Endpoint, EndpointRefusal
from drafthead.heads import UserError
from drafthead.serve import Engine, Report, evaluate
from drafthead.serve.evaluation import cli
from drafthead.serve.evaluation.server_client import parse_counts
from drafthead.serve.http.app import Server
from drafthead.serve.http.connections import HttpServer
from drafthead.serve.http.options import ServerOptions
from drafthead.serve.http.worker import Worker

KEY = "sk-not-for-reports"
PROMPTS = random_prompts(5)


@pytest.fixture(scope="module")
def head(trained):
    return str(trained().head_path)


@pytest.fixture
def serve(target, monkeypatch):
    """Return a function that starts a server which requires KEY, and returns its URL."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    running = []

    def start(head=None, **options):
        options = {"device": "cpu", "num_speculative_tokens": 2, "lookup": False, "kv_cache_tokens": 512} | options
        worker = Worker(lambda: Engine(target, head, **options), "tiny", 1000)
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        http = HttpServer(Server(worker, ServerOptions(api_key=[KEY])), 0, "error", logs_access=True)
        thread = threading.Thread(target=http.run, args=([listener],))
        thread.start()
        running.append((http, thread, worker))
        return f"http://127.0.0.1:{listener.getsockname()[1]}/v1"

    yield start
    for http, thread, worker in running:
        http.should_exit = True
        thread.join()
        worker.stop()


@pytest.mark.slow
def test_a_sound_server_passes_and_accepts_what_the_engine_does(serve, head, tmp_path):
    report = evaluate(head=head, prompts=PROMPTS, max_tokens=24, server=serve(head), min_acceptance=1.1)
    assert (report.passed, report.identical, report.warnings) == (True, 5, [])
    assert report.acceptance.shape == "the server's chain of 2"
    assert report.acceptance.prompts == report.engine_acceptance.prompts
    assert report.acceptance.by_position == report.engine_acceptance.by_position
    assert (list(report.tokens_per_second), report.speedup) == (["transformers", "server"], None)
    report.save_json(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report
    assert KEY not in (tmp_path / "report.json").read_text() + report.to_html() + str(report)


@pytest.mark.slow
def test_a_server_that_misreads_the_head_gets_a_warning(serve, head):
    report = evaluate(head=head, prompts=PROMPTS, max_tokens=24, server=serve(make_head()))
    assert report.passed
    assert "warning: the server accepts clearly less" in str(report)


@pytest.mark.slow
def test_injection_finds_every_divergence_that_the_engine_does(serve, target, tmp_path, capsys):
    other = changed_target(tmp_path, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].mul_(8))
    url, arguments = serve(), (target, None, PROMPTS[:2], 24, other)
    report, local = evaluate(*arguments, server=url), evaluate(*arguments, lookup=False)
    found, wanted = ([replace(each, replay="") for each in result.divergences] for result in (report, local))
    assert found == wanted
    assert report.injections == len(found) > 2
    assert (report.passed, report.compared_tokens) == (False, local.compared_tokens)
    stopped = evaluate(*arguments, server=url, injection=False)
    assert (stopped.injections, len(stopped.divergences)) == (0, stopped.mismatches)

    assert cli.run(shlex.split(report.divergences[0].replay)[1:]) == 1
    assert f"position {found[0].position}: reference {found[0].reference_text!r}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_server_never_drafts_from_a_prompts_earlier_reply(serve):
    """The prompt is listed twice and evaluated twice. No target is given, so the server's own is used."""
    url = serve(lookup=True)
    first, second = (evaluate(prompts=[[5, 6, 7] * 3] * 2, max_tokens=24, server=url) for _ in range(2))
    lengths = {reply.acceptance_length for reply in first.replies + second.replies}
    assert len(lengths) == 1
    assert lengths.pop() < 2.5


@pytest.mark.slow
def test_a_temperature_reaches_the_server(serve, head):
    report = evaluate(head=head, prompts=PROMPTS[:3], max_tokens=16, temperature=1.5, server=serve(head))
    assert (report.passed, report.identical) == (True, 3)
    assert report.acceptance.prompts == report.engine_acceptance.prompts


@pytest.mark.slow
def test_a_server_without_drafts_metrics_or_extensions_says_so(serve, target, monkeypatch):
    arguments = {"target": target, "prompts": ["Hi"], "max_tokens": 8, "server": serve()}
    assert "not decoding speculatively" in evaluate(**arguments).warnings[0]

    def strictly(self, method, path, body=None, send=Endpoint._send):
        for name in ("cache_salt", "return_token_ids"):
            if name in (body or ()):
                raise EndpointRefusal(name, 400, f"unknown field {name}")
        if path == "/metrics":
            raise EndpointRefusal(path, 404, "not found")
        return send(self, method, path, body)

    monkeypatch.setattr(Endpoint, "_send", strictly)
    report = evaluate(**arguments, min_acceptance=1)
    assert (report.identical, report.acceptance, report.passed) == (1, None, False)
    assert "acceptance is unknown" in report.warnings[0]
    assert "not measured" in str(report)
    assert "cceptance length" not in str(report)


@pytest.mark.slow
def test_others_traffic_and_a_prompt_too_long_for_the_server_are_reported(serve, target, monkeypatch):
    def with_another_client(self, *args, complete=Endpoint.complete, **fields):
        complete(self, [9], 8, ignore_eos=True)
        return complete(self, *args, **fields)

    monkeypatch.setattr(Endpoint, "complete", with_another_client)
    report = evaluate(target, None, [[5], [6] * 70], 8, server=serve(max_model_len=64))
    assert "for others" in report.warnings[-1]
    assert (report.identical, report.mismatches) == (1, 1)
    assert report.problems[0].startswith("prompt 2, turn 1 could not run")


def test_secrets_are_not_repeated(serve, target, monkeypatch):
    url = serve()
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hunter2")
    for given in (url, url.replace("//", "//me:hunter2@")):
        with pytest.raises(UserError, match="OPENAI_API_KEY") as refusal:
            evaluate(target, server=given)
        assert "hunter2" not in str(refusal.value)


def test_counters_are_summed_over_a_servers_engines():
    def lines(engine):
        labels = f'engine="{engine}",model_name="a \\"b\\" }}"'
        return f"""# TYPE vllm:spec_decode_num_drafts_total counter
vllm:spec_decode_num_drafts_total{{{labels}}} 10.0
vllm:spec_decode_num_drafts_created{{{labels}}} 1.7e+09
vllm:spec_decode_num_draft_tokens_total{{{labels}}} 19.0
vllm:spec_decode_num_accepted_tokens_total{{{labels}}} 4.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{{{labels},position="0"}} 4.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{{{labels},position="1"}} 0.0
"""

    counts = parse_counts(lines(0) + lines(1))
    assert (counts.length, counts.chain_depth, dict(counts.by_position)) == (1.4, 2, {0: 8, 1: 0})
    assert parse_counts("<html>Sign in</html>") is None
    assert parse_counts("vllm:generation_tokens_total NaN") is None
