"""Judges: reading verdicts, and what a failing endpoint costs. The mock server listens on loopback."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from helpers import PROMPT, SCRIPTS, Config, read_metrics

import judge
from errors import UserError


def make_reply(content, finish_reason="stop"):
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}, {}


def make_error(status, message="error", **headers):
    return status, {"error": {"message": message}}, headers


@contextmanager
def serve_mock_judge(respond):
    """Yields the settings of a judge. `respond(request)` returns the status, the JSON body and extra headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            question = json.loads(body["messages"][1]["content"])
            request = SimpleNamespace(body=body, question=question, authorization=self.headers["Authorization"])
            status, response_body, headers = respond(request)
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", **headers}.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            with suppress(ConnectionError):  # the client may have timed out
                self.wfile.write(json.dumps(response_body).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield {"judge": f"http://127.0.0.1:{server.server_port}/v1", "judge_model": "mock"}
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def shorten_backoff(monkeypatch):
    monkeypatch.setattr(judge, "INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(judge, "MAX_BACKOFF_SECONDS", 0.002)


def judge_pairs(respond, pair_count=1, **settings):
    with serve_mock_judge(respond) as endpoint:
        pairs = [(str(index), "other") for index in range(pair_count)]
        return judge.make_judge(Config(**endpoint, **settings))([PROMPT] * pair_count, pairs, [{}] * pair_count)


@pytest.mark.parametrize(
    "reply, expected",
    [
        ("Answer A is better.", 0),
        ("**B** is clearly better than A, which is vague.", 1),
        ("A good answer is short. The better answer is B.", 1),
        ("A is long and B is short.\n\nVerdict: A", 0),
        ("<think>A is better?</think>\nb", 1),
        ("Answer A is worse.", None),
        ("A is better in style, and B is better in fact.", None),
        ("Neither A nor B is better.", None),
    ],
)
def test_parse_verdict_reads_letters_and_sentences(reply, expected):
    assert judge.parse_verdict(reply) == expected


def test_endpoint_retries_failed_requests_and_counts_unreadable_replies(monkeypatch):
    monkeypatch.setenv("MY_KEY", "hush")
    requests = []

    def prefer_longer(request):
        requests.append(request)
        question = request.question
        is_first_attempt = [earlier.question for earlier in requests].count(question) == 1
        if is_first_attempt:
            if question["A"] == "x":
                time.sleep(1.5)  # this one fails by timing out
            return make_error(500)
        if question["A"] == "?":
            return make_reply("I cannot say")
        return make_reply("**A**" if len(question["A"]) > len(question["B"]) else "B.")

    with serve_mock_judge(prefer_longer) as endpoint:
        endpoint_judge = judge.make_judge(Config(judge_timeout=1.0, judge_key_env="MY_KEY", **endpoint))
        groups = [["x", '", "B": "'], ["?", "yy"]]
        win_rates, skipped = judge.compute_win_rates(endpoint_judge, [PROMPT] * 2, groups, [{}] * 2)
    assert win_rates.tolist() == [[0, 1], [0.5, 0.5]]
    assert skipped.tolist() == [0, 1]
    assert {(request.authorization, request.body["temperature"]) for request in requests} == {("Bearer hush", 0)}


@pytest.mark.parametrize(
    "status, expected", [(401, "HTTP 401.*AuthenticationError"), (400, "HTTP 400.*bad"), (404, "HTTP 404.*bad")]
)
def test_error_on_every_request_is_named_without_the_key(monkeypatch, status, expected):
    monkeypatch.setenv("MY_KEY", "hush")
    with pytest.raises(UserError, match=expected) as error:
        judge_pairs(lambda request: make_error(status, f"bad {request.authorization}"), 2, judge_key_env="MY_KEY")
    assert "hush" not in str(error.value)


def test_response_that_is_no_chat_completion_is_named():
    with pytest.raises(UserError, match="not a chat completion"):
        judge_pairs(lambda _: (200, {"status": "ok"}, {}))


def test_rejected_request_is_a_draw_once_the_judge_has_replied():
    def reject_long_prompts(request):
        return make_error(400) if "long" in request.question.values() else make_reply("A")

    with serve_mock_judge(reject_long_prompts) as endpoint:
        endpoint_judge = judge.make_judge(Config(**endpoint))
        assert endpoint_judge([PROMPT] * 2, [("long", "b"), ("a", "b")], [{}] * 2) == [None, 0]
        win_rates, skipped = judge.compute_win_rates(endpoint_judge, [PROMPT], [["long", "b"]], [{}])
    assert win_rates.tolist() == [[0.5, 0.5]]
    assert skipped.tolist() == [1]


def test_hanging_endpoint_costs_one_wave_of_requests():
    requests = []

    def hang(request):
        requests.append(request)
        time.sleep(0.3)
        return make_reply("A")

    with pytest.raises(UserError, match="no reply within judge_timeout=0.05"):
        judge_pairs(hang, pair_count=200, judge_concurrency=4, judge_timeout=0.05)
    assert len(requests) <= 2 * 4 * judge.MAX_ATTEMPTS


def test_rate_limit_is_waited_out_for_as_long_as_the_server_asks():
    request_times = []

    def limit_rate(request):
        request_times.append(time.monotonic())
        if len(request_times) == 1:
            return make_error(429, Retry_After="0.3")
        return make_error(429) if len(request_times) < 3 * judge.MAX_ATTEMPTS else make_reply("B")

    assert judge_pairs(limit_rate) == [1]
    assert request_times[1] - request_times[0] >= 0.3
    assert judge.get_retry_delay({"retry-after-ms": "250"}, 0) == 0.25
    assert judge.get_retry_delay({"retry-after": formatdate(time.time() + 60, usegmt=True)}, 0) == pytest.approx(
        60, abs=5
    )


@pytest.mark.parametrize(
    "response", [make_error(429, Retry_After="86400"), (429, {"error": {"code": "insufficient_quota"}}, {})]
)
def test_rate_limit_that_cannot_be_waited_out_stops_at_once(response):
    with pytest.raises(UserError, match="HTTP 429"):
        judge_pairs(lambda _: response, pair_count=40)


def test_truncated_reply_is_no_verdict_and_chunked_content_is_read():
    assert judge_pairs(lambda _: make_reply("<think>At first sight A is better", "length")) == [None]
    chunks = [{"type": "thinking", "thinking": "A is better?"}, {"type": "text", "text": "B"}]
    assert judge_pairs(lambda _: make_reply(chunks)) == [1]


def test_rejected_temperature_is_not_sent_again():
    has_temperature = []

    def reject_temperature(request):
        has_temperature.append("temperature" in request.body)
        return make_error(400, "temperature is not supported") if has_temperature[-1] else make_reply("A")

    assert judge_pairs(reject_temperature, pair_count=3, judge_concurrency=1) == [0, 0, 0]
    assert has_temperature == [True, False, False, False]


def test_openai_key_is_sent_only_to_its_own_server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hush")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    authorizations = []

    def record_authorization(request):
        authorizations.append(request.authorization)
        return make_reply("A")

    with serve_mock_judge(record_authorization) as endpoint:
        judge.make_judge(Config(**endpoint))([PROMPT], [("a", "b")], [{}])
        monkeypatch.setenv("OPENAI_BASE_URL", endpoint["judge"])
        judge.make_judge(Config(**endpoint))([PROMPT], [("a", "b")], [{}])
    assert authorizations == ["Bearer unset", "Bearer hush"]
    urls = ["https://api.openai.com/v1", "http://api.openai.com/v1", "https://api.openai.com.example/v1"]
    assert [judge.is_openai_server(url) for url in urls] == [True, False, False]  # compares strings, sends nothing


def test_judge_that_always_picks_the_first_trains_nothing(train, pairs):
    with serve_mock_judge(lambda _: make_reply("A")) as endpoint:
        output_directory, args = train.args(num_samples=3, eval_data=pairs, **endpoint)
        with pytest.raises(UserError, match="all tie"):
            SCRIPTS["online_dpo"].main(args)
    lines = read_metrics(output_directory)
    assert {(line["objective/ties"], line["pairs"], line["judge/skipped"]) for line in lines} == {(1, 0, 0)}
    assert lines[-1]["eval/objective/scores"] == 0.5
    assert not (output_directory / "final").exists()


def test_judge_that_gives_no_verdict_stops_the_run(train):
    config = "async def judge(prompts, pairs, rows):\n    return [None] * len(pairs)\n"
    with pytest.raises(UserError, match="no verdict"):
        train("online_dpo", config, max_steps=2)


def test_judge_that_exits_or_returns_a_dict_is_an_error():
    def exit_judge(prompts, pairs, rows):
        raise SystemExit

    with pytest.raises(UserError, match="judge exit_judge raised SystemExit"):
        judge.compute_win_rates(exit_judge, [PROMPT], [["a", "b"]], [{}])
    with pytest.raises(UserError, match="0, 1 or None for each pair"):
        judge.compute_win_rates(lambda *_: {0: 1, 1: 1}, [PROMPT], [["a", "b"]], [{}])
