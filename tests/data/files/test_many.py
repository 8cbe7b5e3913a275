import threading
import time

from elastic_fsdp.data.files.many import map_files


def test_reads_that_wait_overlap_and_keep_their_order():
    together = threading.Barrier(4, timeout=60)

    def read(number):
        together.wait() if number else time.sleep(0.05)
        return -number

    assert map_files(read, range(9), 4) == [-number for number in range(9)]
