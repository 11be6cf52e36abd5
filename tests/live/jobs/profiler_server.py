"""Trains with a profiler server of its own, as on Vertex AI, and asks it for a profile before and after a capture.

The server listens on every interface, so this runs in a network namespace.
"""

import os
import subprocess
import sys
import threading
import time

import tensorflow as tf

import mpiprof

run, logs = sys.argv[1:]
tf.profiler.experimental.server.start(6009)
matrix, is_warm = tf.ones((4, 4)), threading.Event()


def ask():
    is_warm.wait()
    tf.profiler.experimental.client.trace("grpc://127.0.0.1:6009", f"{logs}/before", 300)
    subprocess.run([sys.executable, "-m", "mpiprof", "capture", run, "--next", "2"], env={"PATH": os.defpath})
    tf.profiler.experimental.client.trace("grpc://127.0.0.1:6009", f"{logs}/after", 300)


asker, steps = threading.Thread(target=ask), 0
asker.start()
while asker.is_alive():
    with mpiprof.step():
        matrix @ matrix
        time.sleep(0.03)
    if (steps := steps + 1) > 3:
        is_warm.set()
