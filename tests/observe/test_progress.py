import io
import os
import pty
import threading
from contextlib import closing, suppress

import pyte
import pytest

from elastic_fsdp.observe.progress import ProgressDisplay
from tests.support.scripts import Script


def test_a_log_gets_a_plain_line_every_ten_seconds_and_at_the_end():
    log = io.StringIO()
    Script(ProgressDisplay(25, log)).resume(1).train(1, 30.0).train(11).checkpoint().train(13, weight=80).end(
        "finished"
    )
    lines = log.getvalue().splitlines()
    assert [line.split(" | ")[0] for line in lines if "|" in line] == [f"step {n}/25" for n in (1, 11, 21, 25)]
    assert "step 11/25 | loss 0.09091 | 8.0 samples/s | 2 workers | 14 s left | no checkpoint yet" in lines
    assert "tokens/s" in lines[-1] and lines[-1].endswith("last checkpoint 12") and "\x1b" not in log.getvalue()


def test_the_last_line_of_a_run_that_ends_early_has_no_time_left():
    log = io.StringIO()
    Script(ProgressDisplay(25, log)).resume(1).train(4).checkpoint().end("finished")
    assert log.getvalue().endswith(
        "step 4/25 | loss 0.25 | 8.0 samples/s | 2 workers | ended early | last checkpoint 4\n"
    )


@pytest.mark.parametrize(
    ("flops", "peak", "shown"), [(8e14, 2e15, "MFU 40.0% | "), (8e14, None, "400.0 TFLOP/s/GPU | "), (None, 2e15, "")]
)
def test_on_gpus_a_line_tells_what_is_known_of_each(flops, peak, shown):
    log = io.StringIO()
    run = Script(ProgressDisplay(4, log)).resume(1).train(2, 5.0, weight=5000, gpu={"flops": None, "peak_flops": peak})
    run.train(2, weight=1000, gpu={"flops": flops, "peak_flops": peak})
    assert f"| 1,000 tokens/s | 500 tokens/s/GPU | {shown}peak 1.0 GiB | 2 workers" in log.getvalue().splitlines()[-1]


def test_a_terminal_gets_one_bar_below_the_messages(monkeypatch):
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"TERM": "xterm", "COLUMNS": "140", "LINES": "24"}.items():
        monkeypatch.setenv(name, value)
    ours, theirs = pty.openpty()
    screen = pyte.Screen(140, 24)

    def watch():
        stream = pyte.ByteStream(screen)
        with suppress(OSError):
            while data := os.read(ours, 4096):
                stream.feed(data)

    watcher = threading.Thread(target=watch)
    watcher.start()
    with open(theirs, "w", encoding="utf-8") as terminal, closing(ProgressDisplay(20, terminal)) as display:
        run = Script(display).resume(1).train(10).crash(1, "[bold]rank 1[/bold] died :smile:")
        run.resume(1, 8, workers=1).train(12).end("finished")
    watcher.join(30)
    os.close(ours)
    *messages, bar = [line.rstrip() for line in screen.display if line.strip()]
    assert messages == ["training", "resumed step 0", "[bold]rank 1[/bold] died :smile:", "resumed step 8"]
    assert "━ step 20/20 | loss 0.05 | 8.0 samples/s | 1 worker" in bar
    assert not screen.cursor.hidden


def test_a_closed_pipe_does_not_end_the_run():
    read, write = os.pipe()
    os.close(read)
    with io.TextIOWrapper(io.FileIO(write, "w"), write_through=True) as pipe:
        assert Script(ProgressDisplay(3, pipe)).resume(1).train(3).end("finished").summary.step == 3
