"""What the probe adds to a step outside the tracer's window: `python benchmarks/probe_steps.py`.

Each loop's step does next to nothing, and is timed in CPU time of its thread, with mpiprof and without.
"""

import json
import subprocess
import sys
import tempfile
import time
import timeit


def explicit():
    import mpiprof

    def step():
        with mpiprof.step():
            pass

    return step


def tf_function():
    import tensorflow as tf

    weight, optimizer = tf.Variable(1.0), tf.compat.v1.train.GradientDescentOptimizer(0.1)

    @tf.function
    def step():
        optimizer.apply_gradients([(tf.constant(1.0), weight)])

    return step


def torch_optimizer():
    import torch

    model, x = torch.nn.Linear(2, 2), torch.ones(2)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(x).sum().backward()
        optimizer.step()

    return step


def gloo_all_reduce():
    import torch

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    x = torch.ones(2)
    return lambda: torch.distributed.all_reduce(x)


LOOPS = {loop.__name__: loop for loop in (explicit, tf_function, torch_optimizer, gloo_all_reduce)}


def step_us(name, *prefix):
    return json.loads(subprocess.run([*prefix, sys.executable, __file__, name], capture_output=True, check=True).stdout)


if __name__ == "__main__" and sys.argv[1:]:
    print(min(timeit.repeat(LOOPS[sys.argv[1]](), timer=time.thread_time, repeat=200, number=20)) / 20 * 1e6)
elif __name__ == "__main__":
    for name in LOOPS:
        with tempfile.TemporaryDirectory() as directory:
            plain = step_us(name)
            probed = step_us(
                name, sys.executable, "-m", "mpiprof", "-np", "1", "--tracer", "none", "-o", f"{directory}/r"
            )
        print(
            f"{name:16} {plain:7.1f} us without, {probed:7.1f} us with: +{probed - plain:.1f} us, x{probed / plain:.2f}"
        )
