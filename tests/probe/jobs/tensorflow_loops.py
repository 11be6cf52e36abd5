"""Runs the kind of TensorFlow loop that the second argument names. The first is a directory for its own logs."""

import sys
import time
import timeit

import numpy as np
import tensorflow as tf

import mpiprof

X, Y = np.ones((20, 4), np.float32), np.ones((20, 1), np.float32)
LOGS = sys.argv[1]


def compiled(**options):
    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    return model


def batches(count):
    def slow(index):
        time.sleep(0.02)
        return index

    indices = tf.data.Dataset.range(count).map(lambda index: tf.numpy_function(slow, [index], tf.int64))
    options = tf.data.Options()
    options.autotune.enabled = False
    return indices.map(lambda _: tf.ones((2, 4))).with_options(options)


def trainer():
    weights, optimizer = tf.Variable(tf.ones((4, 1))), tf.keras.optimizers.SGD()

    def train(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.matmul(x, weights))
        optimizer.apply_gradients([(tape.gradient(loss, weights), weights)])

    return train


def validate():
    with mpiprof.range("validation"):
        time.sleep(0.01)


class Validation(tf.keras.callbacks.Callback):
    def on_test_batch_end(self, batch, logs=None):
        validate()


def fit():
    compiled().fit(X, Y, batch_size=4, epochs=2, validation_data=(X[:4], Y[:4]), callbacks=[Validation()], verbose=0)


def fit_several_per_execution():
    compiled(steps_per_execution=2).fit(X, Y, batch_size=4, epochs=2, verbose=0)


def fit_with_tensorboard():
    callback = tf.keras.callbacks.TensorBoard(LOGS, profile_batch=(4, 5), write_graph=False)
    compiled().fit(X, Y, batch_size=2, callbacks=[callback], verbose=0)


def custom_loop():
    prepare, augment, evaluate = (tf.function(lambda x: x + 1) for _ in range(3))
    for _ in range(6):
        prepare(tf.ones(1))
    inner = tf.function(trainer())
    outer = tf.function(lambda x: inner(x))
    for _ in range(2):
        for x in batches(5):
            outer(augment(x))
        for _ in range(2):
            evaluate(tf.ones(1))
            validate()


def timed_gan():
    discriminator, generator = tf.function(trainer()), tf.function(trainer())
    timeit.timeit(lambda: (discriminator(X), generator(X)), number=10)


def eager_with_own_profiler():
    train = trainer()
    for step in range(1, 11):
        if step == 4:
            tf.profiler.experimental.start(logdir=LOGS)
        train(X)
        if step == 5:
            tf.profiler.experimental.stop()


def inference():
    infer = tf.function(lambda x: tf.matmul(x, x, transpose_a=True))
    for _ in range(10):
        infer(X)


def session():
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, (20, 4))
        loss = tf.reduce_sum(tf.matmul(x, v1.get_variable("weights", (4, 1))))
        train = v1.train.AdamOptimizer().minimize(loss, v1.train.get_or_create_global_step())
        with v1.train.MonitoredTrainingSession() as monitored:
            for _ in range(2):
                for _ in range(5):
                    monitored.run({"train": train, "loss": loss}, {x: X})
                monitored.run(loss, {x: X})
                validate()


def estimator():
    def model(features, mode):
        loss = tf.reduce_sum(tf.matmul(features, tf.compat.v1.get_variable("weights", (4, 1))))
        train = tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(loss, tf.compat.v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    tf.estimator.Estimator(model, LOGS + "-model").train(lambda: tf.data.Dataset.from_tensors(X).repeat(10))


def no_steps():
    tf.matmul(X, X, transpose_a=True)


globals()[sys.argv[2]]()
