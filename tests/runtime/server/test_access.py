"""Who is answered, and what one client can learn of another."""

import http.client
import json

import pytest
from harness import precast
from serving import Server

BODY = {"prompt": "a", "max_tokens": 1}


def request(server, method="POST", path="/v1/completions", body=BODY, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request(method, path, json.dumps(body), {name.replace("_", "-"): x for name, x in headers.items()})
    return connection.getresponse()


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"Origin": "https://elsewhere.example"}, "--allowed-origin"),
        ({"Origin": "http://127.0.0.1:1"}, "--allowed-origin"),
        ({"Origin": "null"}, "--allowed-origin"),
        ({"Host": "elsewhere.example"}, "--allowed-host"),
        ({"Host": "localhost.elsewhere.example:80", "Origin": "http://localhost.elsewhere.example:80"}, "-host"),
        ({"Host": "[broken"}, "--allowed-host"),
    ],
)
def test_another_sites_page_cannot_use_a_keyless_server(server, headers, flag):
    response = request(server, **headers)
    assert response.status == 403 and flag in json.load(response)["error"]["message"]


@pytest.mark.parametrize("host", ["localhost:80", "LOCALHOST", "app.localhost", "127.0.0.1:9", "[::1]:8000"])
def test_the_servers_own_names_and_pages_are_answered(server, host):
    assert request(server, Host=host, Origin=f"http://{host}").status == 200


def test_an_allowed_origin_gets_cors_and_an_allowed_host_an_answer(tiny_plan):
    page = "https://app.example"
    with Server(tiny_plan(), "--allowed-origin", f"{page}/", "--allowed-host", "Model.example") as server:
        asked = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization"}
        responses = [
            request(server, "OPTIONS", Origin=page, **asked),
            request(server, Origin=page, Host="model.example:8000"),
            request(server, body={}, Origin=page),
            request(server, Origin="https://other.example"),
        ]
        seen = [(response.status, response.getheader("access-control-allow-origin")) for response in responses]
        assert seen == [(200, page), (200, page), (400, page), (403, None)]


def test_listening_beyond_loopback_needs_a_key_or_consent(tmp_path):
    """The plan is missing, so that no server ever listens."""
    refused = precast("serve", tmp_path, "--host", "0.0.0.0", "--port", 0)
    assert refused.returncode == 2 and "--allow-anonymous" in refused.stderr
    for consent in (["--allow-anonymous"], ["--api-key", "sesame"]):
        assert "is not a plan" in precast("serve", "artifacts/x", "--host", "0.0.0.0", "--port", 0, *consent).stderr


def test_pages_are_shared_only_within_one_key_salt_and_user(tiny_plan):
    with Server(tiny_plan(), "--api-key", "one", "--api-key", "two") as server:

        def cached(key, **fields):
            body = {"prompt": [7] * 100, "max_tokens": 1, **fields}
            usage = json.load(request(server, body=body, Authorization=f"Bearer {key}"))["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        owners = [("one", {}), ("two", {})]
        owners += [("one", {name: text}) for name in ("cache_salt", "user", "safety_identifier") for text in "ab"]
        assert [cached(key, **fields) for key, fields in owners] == [0] * len(owners)
        assert [cached(key, **fields) for key, fields in owners] == [96] * len(owners)
