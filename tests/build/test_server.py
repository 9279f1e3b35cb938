"""The compile server as a real process on 127.0.0.1, and its client."""

import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psutil
import pytest
import torch
from click.testing import CliRunner
from jobs import scaling
from prometheus_client.parser import text_string_to_metric_families
from support import assert_matches_eager

from firesteel.build import batch, build, protocol, remote, workers
from firesteel.cli import main
from firesteel.ir import serial

pytestmark = pytest.mark.filterwarnings("error:The compile server")


class Server:
    def __init__(self, process):
        self.url = process.stdout.readline().decode().split()[1]
        self.port = int(self.url.rpartition(":")[2])
        self.process = psutil.Process(process.pid)

    def ask(self, path, body=None, headers=()):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            headers = {protocol.VERSION_HEADER: protocol.version(), **dict(headers)}
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, *labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == f"firesteel_{name}"]
        return sum(sample.value for sample in samples if tuple(sample.labels.values()) == labels)

    def busy_worker(self):
        until(lambda: self.metric("queue") and self.process.children())
        return self.process.children()[0]

    def bytes(self):
        total = 0
        for process in (self.process, *self.process.children()):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total


@contextmanager
def serving(folder, *options, **variables):
    command = [sys.executable, "-m", "firesteel", "serve", "--host", "127.0.0.1", "--port", "0", *options]
    environment = os.environ | {"FIRESTEEL_CACHE_DIR": str(folder / "server")} | variables
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("shared"), "--workers", "2", "--queue", "100") as running:
        yield running


@pytest.fixture(autouse=True)
def built_locally(monkeypatch, tmp_path):
    """Makes this a new client, and lists the jobs that its own workers are given."""
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "client"))
    monkeypatch.setattr(remote, "_failed_at", {})
    monkeypatch.setattr(remote, "_warned", set())
    jobs, submit = [], workers.Pool.submit
    monkeypatch.setattr(workers.Pool, "submit", lambda pool, texts: jobs.extend(texts) or submit(pool, texts))
    return jobs


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def lines(*jobs):
    return "\n".join(map(serial.dumps, jobs))


def built(*jobs):
    return build(jobs, ["a test's kernel"] * len(jobs))


def assert_warns_once_and_builds_locally(cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert built(scaling(-1))[0].code and built(scaling(-2))[0].code
    (warning,) = caught
    assert cause in str(warning.message) and "builds locally" in str(warning.message)


def test_a_program_built_by_the_server_matches_eager(server, monkeypatch, built_locally):
    monkeypatch.setenv("FIRESTEEL_SERVER", server.url)
    before = server.metric("jobs_total", "built")
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GELU(), torch.nn.Softmax(1)).eval()
    assert_matches_eager(model, torch.randn(1, 3, 11, 11))
    assert server.metric("jobs_total", "built") > before and not built_locally


def test_misses_go_together_and_are_kept(server, monkeypatch, built_locally):
    monkeypatch.setenv("FIRESTEEL_SERVER", server.url)
    jobs, before = [scaling(100 + n) for n in range(5)], server.metric("request_seconds_count")
    assert built(*jobs) == built(*jobs)
    assert server.metric("request_seconds_count") == before + 1 and not built_locally


def test_eight_clients_have_equal_jobs_built_once(server, tmp_path):
    script = """import sys, zlib
from jobs import scaling
from firesteel.build import build
jobs = [scaling(200 + n, steps=2) for n in range(6)] + [scaling(300 + int(sys.argv[1]))]
print(flush=True), sys.stdin.read()
print([zlib.crc32(image.code) for image in build(jobs, "abcdefg")[:6]])"""
    before, clients = server.metric("jobs_total", "built"), []
    for n in range(8):
        variables = {"FIRESTEEL_SERVER": server.url, "FIRESTEEL_CACHE_DIR": str(tmp_path / str(n))}
        environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-W", "error::RuntimeWarning", "-c", script, str(n)]
        clients.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment))
    for client in clients:
        client.stdout.readline()
    for client in clients:
        client.stdin.close()
    assert len({client.stdout.read() for client in clients}) == 1
    assert [client.wait() for client in clients] == [0] * 8
    assert server.metric("jobs_total", "built") == before + 6 + 8
    assert server.metric("jobs_total", "shared") > 0


def test_limits_refuse_a_request(server):
    assert server.ask("/build", lines(scaling(0)), {protocol.VERSION_HEADER: "0"})[0] == 409
    assert server.ask("/build", lines(scaling(0)), {"Host": "elsewhere.invalid"})[0] == 403
    assert server.ask("/build", b"\x80\x04")[0] == 400
    assert server.ask("/build", "", {"Content-Length": str(1 << 40)})[0] == 413
    assert server.ask("/build", iter([b" " * (1 << 20)] * 5))[0] == 413
    assert server.ask("/build", "[]\n" * (protocol.REQUEST_JOBS + 1))[0] == 413
    assert server.ask("/build", lines(*map(scaling, range(1000, 1101))))[0] == 503
    assert server.metric("refusals_total", "size") == 3
    assert json.loads(server.ask("/health")[1]) == {"status": "ok", "version": protocol.version()}


def test_a_bad_job_spoils_no_other(server):
    status, body = server.ask("/build", "[" * 200_000 + "\n" + lines(scaling(400)))
    bad, good = json.loads(body)["results"]
    assert status == 200 and "not valid" in bad["error"] and good["code"]


def test_a_killed_worker_costs_a_retry(tmp_path):
    with serving(tmp_path) as server, ThreadPoolExecutor() as threads:
        answer = threads.submit(server.ask, "/build", lines(scaling(0, steps=8)))
        server.busy_worker().kill()
        assert json.loads(answer.result()[1])["results"][0]["code"]


def test_a_client_that_leaves_takes_its_job_along(server):
    before = server.metric("jobs_total", "built")
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", "/build", lines(scaling(0, 400)), {protocol.VERSION_HEADER: protocol.version()})
        server.busy_worker()
    until(lambda: server.metric("refusals_total", "abandoned"))
    assert server.metric("queue") == 0 and server.metric("jobs_total", "built") == before


def test_a_request_runs_out_of_time(tmp_path):
    with serving(tmp_path, "--seconds", "0.2") as server:
        assert server.ask("/build", lines(scaling(0, steps=400)))[0] == 504
        until(lambda: not server.process.children())


def test_a_server_killed_during_a_job_leaves_no_worker_and_the_client_builds(tmp_path, monkeypatch, built_locally):
    with serving(tmp_path) as server:
        monkeypatch.setenv("FIRESTEEL_SERVER", server.url)
        pending = batch.submit([scaling(0, steps=8)], ["a slow kernel"])
        worker = server.busy_worker()
        server.process.send_signal(signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="gave no answer"):
            assert pending.result()[0].code
        assert built(scaling(1))[0].code and len(built_locally) == 2
        until(lambda: has_ended(worker))


def test_memory_returns_after_a_burst(tmp_path):
    with serving(tmp_path, "--workers", "2") as server, ThreadPoolExecutor(8) as threads:
        server.ask("/health")
        idle = server.bytes()
        requests = [lines(*map(scaling, range(start, start + 10))) for start in range(0, 500, 10)]
        assert {status for status, _ in threads.map(lambda body: server.ask("/build", body), requests)} == {200}
        assert server.metric("jobs_total", "built") == 500
        until(lambda: server.bytes() < idle + (30 << 20))


@pytest.mark.parametrize(("listens", "cause"), [(False, "refused"), (True, "gave no answer")], ids=["dead", "slow"])
def test_a_silent_server_is_passed_over(listens, cause, monkeypatch):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        monkeypatch.setenv("FIRESTEEL_SERVER", f"127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("FIRESTEEL_SERVER_SECONDS", "0.2")
        assert_warns_once_and_builds_locally(cause)


def test_another_version_is_passed_over(server, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_SERVER", server.url)
    monkeypatch.setattr(protocol, "version", lambda: "older")
    assert_warns_once_and_builds_locally("another version")


def test_an_image_that_points_outside_its_code_is_not_believed():
    with pytest.raises(ValueError, match="outside"):
        protocol.decode_result({"code": "AAAA", "entry": 0, "imports": [[0, "cos"]]})


def test_with_no_server_the_client_is_not_imported():
    script = "import sys, jobs; from firesteel.build import build; build([jobs.scaling(0)], 'a'); print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    modules = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert not {"firesteel.build.remote", "http.client"} & set(modules)


@pytest.mark.skipif(not shutil.which("openssl"), reason="the certificate is made with openssl")
def test_tls_and_a_token(tmp_path, monkeypatch, built_locally):
    certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with serving(tmp_path, "--certificate", certificate, "--key", key, FIRESTEEL_SERVER_TOKEN="right") as server:
        monkeypatch.setenv("FIRESTEEL_SERVER", server.url)
        monkeypatch.setattr(remote, "CONNECT_SECONDS", 30)
        for n, (token, cause) in enumerate([("right", "CERTIFICATE_VERIFY_FAILED"), ("", "401"), ("wrong", "401")]):
            monkeypatch.setenv("FIRESTEEL_SERVER_TOKEN", token)
            with pytest.warns(RuntimeWarning, match=cause):
                built(scaling(n))
            monkeypatch.setenv("SSL_CERT_FILE", certificate)
            remote._failed_at.clear()
            remote._warned.clear()
        monkeypatch.setenv("FIRESTEEL_SERVER_TOKEN", "right")
        assert built(scaling(3))[0].code and len(built_locally) == 3


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "builds.invalid"])
def test_any_address_but_loopback_needs_a_token(host, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *args, **options: pytest.fail("it tried to listen"))
    result = CliRunner().invoke(main, ["serve", "--host", host])
    assert result.exit_code == 2 and "needs a token" in result.output
