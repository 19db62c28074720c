"""examples/service.py under uvicorn, with clients that disconnect and workers that are killed."""

import asyncio
import os
import re
import signal
import subprocess
import sys

import httpx
import pytest
from sklearn.datasets import load_digits

from testkit import support
from testkit.loops import in_a_loop, until

CLIENTS = 50
TEXT = "the quick brown fox jumps over a lazy dog, and then it runs home. " * 3


@pytest.fixture
def service(tmp_path):
    log = tmp_path / "log"
    with log.open("w") as file:
        command = [sys.executable, support.ROOT / "examples/service.py", "--port", "0"]
        process = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        support.wait_for(lambda: "Uvicorn running" in log.read_text() or process.poll() is not None, 300)
        yield re.search(r"running on (\S+)", log.read_text())[1]
        process.terminate()
        process.wait(60)
        assert "Application shutdown complete" in log.read_text()
    finally:
        process.kill()
        process.wait()
        print(log.read_text()[-3000:])


@in_a_loop
async def test_fifty_clients_get_right_answers_through_disconnects_and_kills(service):
    pictures, labels = load_digits(return_X_y=True)
    rounds, failures, has_ended = [0] * CLIENTS, [], False

    async def ask(http, number):
        response = await http.post("/digit", json=pictures[number].tolist())
        assert response.raise_for_status().json() == expected[number]
        prompt, rest = TEXT[number : number + 8], TEXT[number + 8 : number + 28]
        if number % 5:
            assert (await http.get("/continue", params={"prompt": prompt, "count": 20})).text == rest
            return
        async with http.stream("GET", "/continue", params={"prompt": prompt, "count": 10**9}) as endless:
            assert (await anext(endless.aiter_text()))[0] == rest[0]

    async def client(http, number):
        while not has_ended:
            try:
                await ask(http, number)
                rounds[number] += 1
            except (httpx.HTTPStatusError, httpx.RemoteProtocolError) as error:
                failures.append(error)

    async def every_client_finishes_a_round():
        before = list(rounds)
        await until(lambda: all(now > then for now, then in zip(rounds, before, strict=True)), 300)

    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=service, timeout=300, limits=limits, trust_env=False) as http:
        expected = [(await http.post("/digit", json=each.tolist())).json() for each in pictures[:CLIENTS]]
        assert sum(expected == labels[:CLIENTS]) >= 47
        first_pids = (await http.get("/pids")).json()
        async with asyncio.TaskGroup() as clients:
            for number in range(CLIENTS):
                clients.create_task(client(http, number))
            await every_client_finishes_a_round()
            assert ((await http.get("/pids")).json(), failures) == (first_pids, [])
            for pid in first_pids:
                os.kill(pid, signal.SIGKILL)
            await every_client_finishes_a_round()
            await every_client_finishes_a_round()
            has_ended = True
        assert len(failures) <= CLIENTS + 1  # Each open stream, and the one call that was running.
        last_pids = (await http.get("/pids")).json()
        assert not set(first_pids) & set(last_pids)
        await until(lambda: support.is_idle(last_pids[1]))  # No endless stream goes on.
