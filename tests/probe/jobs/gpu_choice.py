"""Prints which GPUs TensorFlow would use. Only the driver's list of devices is stood in for."""

import os
import sys

import tensorflow as tf
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context

tokens = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
devices = [b"/physical_device:CPU:0", *(b"/physical_device:GPU:%d" % index for index in range(len(tokens)))]
context.pywrap_tfe.TF_ListPhysicalDevices = lambda: devices
local_rank = int(sys.argv[1])


def visible():
    return [tokens[int(gpu.name.split(":")[-1])] for gpu in tf.config.get_visible_devices("GPU")]


def in_session(config):
    def stop(target, config):
        raise StopIteration(config.gpu_options.visible_device_list)

    pywrap_tf_session.TF_NewSessionOptions = stop
    try:
        tf.compat.v1.Session(config=config)
    except StopIteration as stopped:
        return tokens[int(stopped.value)]


print("default", *visible())
plain = tf.compat.v1.ConfigProto()
print("session", in_session(None), in_session(plain), repr(plain.gpu_options.visible_device_list))
print("visible_device_list", in_session(tf.compat.v1.ConfigProto(gpu_options={"visible_device_list": "2"})))
for name, position in ("horovod", local_rank), ("override", 0):
    tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[position], "GPU")
    print(name, *visible())
