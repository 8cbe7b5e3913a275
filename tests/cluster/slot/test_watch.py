import asyncio
import os
import signal
import subprocess
import sys
import time

import pytest

from elastic_fsdp.cluster.slot.watch import LOOK_SECONDS, ProcessWatch
from tests.support.jobs import wait_for

# A call through PyDLL keeps the GIL. The hashing needs none, and stands for Ray's own threads.
HOLDS_THE_GIL = """
import ctypes, hashlib, threading, time

threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 2**31 - 1), daemon=True).start()
time.sleep(0.2)
print(flush=True)
ctypes.PyDLL(None).sleep(600)
"""
TRAINS = """
import threading, time

def train():
    print(flush=True) or time.sleep(600)

def run_worker():
    train()

threading.Thread(target=run_worker).start()
"""


@pytest.fixture
def start():
    processes = []

    def start(code="import time; print(flush=True); time.sleep(600)"):
        processes.append(subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE))
        processes[-1].stdout.readline()
        return processes[-1], ProcessWatch(processes[-1].pid)

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def looks(watch, count):
    return [watch.look() for _ in range(count)]


def test_a_dead_process_is_gone_before_and_after_its_parent_has_reaped_it(start):
    process, watch = start()
    assert (watch.look(), watch.is_ending()) == ("alive", False)
    watch.kill()
    wait_for(lambda: watch.look() == "gone", "its end")
    process.wait()
    assert (watch.look(), watch.is_ending()) == ("gone", True)
    watch.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of another process's end")
@pytest.mark.timeout(60)
def test_a_pause_ends_with_the_process(start, monkeypatch):
    _, watch = start()
    monkeypatch.setattr("elastic_fsdp.cluster.slot.watch.LOOK_SECONDS", 3600)

    async def kill_meanwhile():
        asyncio.get_running_loop().call_soon(watch.kill)
        await watch.pause()

    asyncio.run(kill_meanwhile())
    assert watch.look() == "gone"


def test_a_stopped_process_is_frozen_after_a_while(start):
    process, watch = start()
    process.send_signal(signal.SIGSTOP)
    wait_for(watch.is_stopped, "it to stop")
    seen = looks(watch, round(3 / LOOK_SECONDS))
    assert (seen[0], seen[-1]) == ("alive", "frozen")

    process.send_signal(signal.SIGCONT)
    wait_for(lambda: not watch.is_stopped(), "it to go on")
    assert watch.look() == "alive"


@pytest.mark.skipif(os.geteuid() != 0, reason="py-spy needs the right to trace processes")
def test_the_stack_is_that_of_the_training_alone(start):
    _, watch = start(TRAINS)
    stack = wait_for(watch.stack, "py-spy")
    assert [line.split()[0] for line in stack.splitlines()] == ["train"]


def test_a_process_that_gets_no_cpu_time_is_frozen_unless_it_is_heard(start):
    _, watch = start()
    for _ in range(10):
        watch.heard()
        assert "frozen" not in looks(watch, round(5 / LOOK_SECONDS))
    assert looks(watch, round(10 / LOOK_SECONDS))[-1] == "frozen"


def test_a_process_that_only_holds_the_gil_is_not_frozen(start):
    _, watch = start(HOLDS_THE_GIL)
    for _ in range(round(10 / LOOK_SECONDS)):
        assert watch.look() == "alive"
        time.sleep(LOOK_SECONDS / 4)
