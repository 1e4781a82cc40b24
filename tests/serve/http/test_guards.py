"""A missing secret never turns the API key off, and web pages cannot call a server that has no key."""

import asyncio

import httpx
import pytest
from http_rigs import COMPLETIONS, KEY, VALID, InProcessServer

from drafthead.heads import UserError
from drafthead.serve.http import cli
from drafthead.serve.http.app import Server
from drafthead.serve.http.options import API_KEY_VARIABLES

PROXY = ["--allowed-hosts", "llm.example"]


@pytest.fixture(autouse=True)
def no_keys_in_the_environment(monkeypatch):
    for name in API_KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = InProcessServer(tmp_path_factory.mktemp("target"))
    yield rig
    rig.worker.stop()


def options_of(*flags):
    return cli.parse_command(["--target", "model", *flags]).server


def ask(rig, flags, headers, address="127.0.0.1", method="POST", path=COMPLETIONS):
    """Call the app directly, as if the connection had arrived at `address`. No socket is opened."""
    request = httpx.Request(method, f"http://{address}:8000{path}", headers=headers, json=VALID[COMPLETIONS])
    app = Server(rig.worker, options_of(*flags)).app()
    return asyncio.run(httpx.ASGITransport(app).handle_async_request(request))


@pytest.mark.parametrize("name", API_KEY_VARIABLES)
def test_an_empty_key_is_refused_before_anything_loads(monkeypatch, name):
    for blank in ("", " \n"):
        monkeypatch.setenv(name, blank)
        with pytest.raises(UserError, match=f"unset {name}"):
            options_of()
        with pytest.raises(UserError, match="--api-key is empty"):
            options_of("--api-key", KEY, blank)
    assert options_of("--api-key", KEY).api_key == [KEY]
    monkeypatch.setenv(name, f"{KEY}\n")
    assert options_of().api_key == [KEY]


@pytest.mark.parametrize(
    ("flags", "headers", "status"),
    [
        *(([], {"host": host}, 200) for host in ("LOCALHOST:9", "[::1]:8000", "0.0.0.0:8000", "a.localhost")),
        *(([], {"host": host}, 403) for host in ("site.example:8000", "localhost.example", "127.0.0.1.example", "[")),
        ([], {"origin": "http://127.0.0.1:8000"}, 200),
        *(([], {"origin": origin}, 403) for origin in ("https://site.example", "http://127.0.0.1:3000", "null", "")),
        ([], {"host": "site.example", "origin": "http://site.example"}, 403),
        (["--host", "0.0.0.0"], {"host": "site.example"}, 403),
        (PROXY, {"host": "llm.example:443", "origin": "https://llm.example"}, 200),
        (PROXY, {"origin": "https://llm.example"}, 200),
        (PROXY, {"host": "site.example"}, 403),
        (["--allowed-hosts", "*"], {"host": "site.example"}, 200),
        (["--allowed-hosts", "*"], {"origin": "https://site.example"}, 403),
        (["--allowed-origins", "app://notes"], {"origin": "app://notes"}, 200),
        (["--api-key", KEY], {"host": "a.example", "origin": "app://notes", "authorization": f"Bearer {KEY}"}, 200),
        (["--api-key", KEY], {"origin": "https://site.example"}, 401),
    ],
)
def test_hosts_and_origins_on_loopback(rig, flags, headers, status):
    assert ask(rig, flags, headers).status_code == status


def test_every_route_is_guarded(rig):
    for path in ("/", "/health", "/metrics", "/v1/models", "/unknown"):
        assert ask(rig, ["--public-metrics"], {"host": "site.example"}, method="GET", path=path).status_code == 403


def test_on_a_network_any_name_reaches_the_server_but_no_other_page_does(rig):
    cases = [([], {"host": "service"}), ([], {"origin": "http://a.example"}), (PROXY, {"host": "service"}), (PROXY, {})]
    assert [ask(rig, *case, address="192.0.2.1").status_code for case in cases] == [200, 403, 403, 200]


def test_an_allowed_origin_passes_a_browsers_preflight(rig):
    headers = {"origin": "https://chat.example", "access-control-request-method": "POST"}
    response = ask(rig, ["--allowed-origins", '["https://chat.example"]'], headers, method="OPTIONS")
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "https://chat.example")


@pytest.mark.parametrize("flags", [["--allowed-hosts", "https://llm.example"], ["--allowed-origins", "chat.example"]])
def test_a_name_that_could_never_match_is_refused(flags):
    with pytest.raises(UserError, match=f"{flags[0]} must be a list of"):
        options_of(*flags)
