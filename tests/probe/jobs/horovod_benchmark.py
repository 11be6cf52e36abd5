"""Eight steps through timeit, the last two under the script's own profiler, which all ranks point at one directory."""

import sys
import timeit

import horovod.tensorflow as hvd
import tensorflow as tf

hvd.init()
weights, optimizer = tf.Variable(tf.ones(4)), tf.optimizers.SGD()


@tf.function
def train(is_first):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weights * weights)
    optimizer.apply_gradients(zip(hvd.DistributedGradientTape(tape).gradient(loss, [weights]), [weights], strict=True))
    if is_first:
        hvd.broadcast_variables([weights], root_rank=0)


def signed_step():
    train(is_first=False)
    with tf.profiler.experimental.Trace(f"I am {hvd.rank()}"):
        pass


train(is_first=True)
timeit.timeit(signed_step, number=5)
with tf.profiler.experimental.Profile(sys.argv[1]):
    timeit.timeit(signed_step, number=2)
