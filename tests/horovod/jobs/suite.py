"""Runs the benchmarks one after the other in one process, since starting TensorFlow takes longer than they do."""

import runpy
import sys
from pathlib import Path

import tensorflow as tf


def tiny(weights, input_shape, classes):
    """Even the smallest application model takes half a minute to trace."""
    layers = [tf.keras.layers.Flatten(input_shape=input_shape), tf.keras.layers.Dense(classes, "softmax")]
    return tf.keras.Sequential(layers)


tf.keras.applications.Tiny = tiny
directory = Path(sys.argv[1])
small = ["--model=Tiny", "--image-size=8", "--batch-size=2", "--warm-up=1", "--rounds=2", "--steps=10"]
for name, *options in (
    ["throughput.py", "--loop=tape", *small],
    ["throughput.py", "--loop=fit", *small],
    ["allreduce.py", "--max-bytes=300", "--repeats=3"],
):
    sys.argv = [name, "--json", *options]
    runpy.run_path(str(directory / name), run_name="__main__")
