"""Two ranks train a small model with Horovod, and rank 1 is 30 ms late in every step."""

import argparse
import time
import timeit

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import tensorflow as tf

STEPS = 30

parser = argparse.ArgumentParser()
parser.add_argument("loop", choices=["fit", "tape"])
parser.add_argument("--every-collective", action="store_true")
parser.add_argument("--timeline")
arguments = parser.parse_args()

alone = hvd.ProcessSet([1])
hvd.init(process_sets=[alone] if arguments.every_collective else None)
model = tf.keras.Sequential([tf.keras.layers.Dense(16, input_shape=[8], name="a"), tf.keras.layers.Dense(1, name="b")])
inputs, targets = tf.ones([4, 8]), tf.ones([4, 1])


def dawdle(*_):
    time.sleep(0.03 * hvd.rank())


def every_collective():
    five, three = tf.fill([5], 1.0 + hvd.rank()), tf.ones([3])
    assert hvd.allreduce(five, op=hvd.Sum)[0] == 3
    assert hvd.grouped_allreduce([five, three], op=hvd.Sum)[1][0] == 2
    assert len(hvd.allgather(five[: 1 + hvd.rank()])) == 3
    assert len(hvd.grouped_allgather([five, three])[0]) == 10
    assert hvd.broadcast(five, root_rank=1)[0] == 2
    assert len(hvd.alltoall(tf.ones([6]))) == 6
    assert len(hvd.reducescatter(tf.ones([8]))) == 4
    assert len(hvd.grouped_reducescatter([tf.ones([8]), tf.ones([4])])[1]) == 2
    variable = tf.Variable(five, name="v")
    hvd.broadcast_([variable], root_rank=0)
    assert variable[0] == 1

    # What only one rank submits must not shift the count of what both do.
    if alone.included():
        hvd.allreduce(three, process_set=alone)
        hvd.allreduce(tf.ones([7]), op=hvd.Sum)
    hvd.join()
    hvd.allreduce(tf.ones([9]), op=hvd.Sum)

    @tf.function
    def scoped():
        with tf.name_scope(f"rank{hvd.rank()}"):
            return hvd.allreduce(five, op=hvd.Sum, name="unscoped", ignore_name_scope=True)

    assert scoped()[0] == 3
    try:
        hvd.allreduce(tf.ones([11 + hvd.rank()]))
    except tf.errors.OpError as error:
        print("refused:", "Mismatched" in error.message, flush=True)


def fit():
    model.compile(hvd_keras.DistributedOptimizer(tf.keras.optimizers.legacy.SGD()), loss="mse")
    late = tf.keras.callbacks.LambdaCallback(on_train_batch_begin=dawdle)
    model.fit(tf.data.Dataset.from_tensors((inputs, targets)).repeat(STEPS), verbose=0, callbacks=[late])


def tape():
    optimizer = tf.keras.optimizers.legacy.SGD()

    @tf.function
    def train_step():
        with tf.GradientTape() as recording:
            loss = tf.reduce_mean(tf.square(model(inputs) - targets))
        gradients = hvd.DistributedGradientTape(recording).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))  # noqa: B905

    timeit.timeit(lambda: (dawdle(), train_step()), number=STEPS)


if arguments.every_collective:
    every_collective()
if arguments.timeline:
    hvd.start_timeline(arguments.timeline)
{"fit": fit, "tape": tape}[arguments.loop]()
if arguments.timeline:
    hvd.stop_timeline()
