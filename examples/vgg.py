"""Data-parallel training of VGG, one process for each GPU:

    mpiexec -np 2 python vgg.py --layers 16 -b 32 -u batch -i 100

Gradients are averaged by Horovod if it is installed, and by mpi4py if not.
"""

import argparse
import csv
import itertools
import os

import numpy as np
import tensorflow as tf

try:
    import horovod.tensorflow as hvd
except ImportError:
    hvd = None
    from mpi4py import MPI

CONVOLUTIONS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
FILTERS = (64, 128, 256, 512, 512)
SYNTHETIC_CLASSES = 10
SYNTHETIC_IMAGES = 1024


def parse_arguments():
    parser = argparse.ArgumentParser(description="Train VGG on several GPUs.")
    parser.add_argument("--layers", type=int, choices=sorted(CONVOLUTIONS), default=11)
    parser.add_argument("-b", "--batch_size", type=positive, default=8, help="images a step, on each rank")
    parser.add_argument("-u", "--iter_unit", choices=("batch", "epoch"), default="batch")
    parser.add_argument("-i", "--num_iter", type=positive, default=20, help="how many batches or epochs")
    parser.add_argument("--image_size", type=positive, default=32, help="the paper has 224")
    parser.add_argument("--data_dir", help="a folder of images for each class; without it, images are synthetic")
    parser.add_argument("--log_dir", help="where to write loss.csv")
    arguments = parser.parse_args()
    if arguments.data_dir and not os.path.isdir(arguments.data_dir):
        parser.error(f"--data_dir: {arguments.data_dir} is not a directory")
    return arguments


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def join_job():
    """Returns this process's rank and the number of ranks, and takes a GPU if there is one."""
    if hvd:
        hvd.init()
        rank, size, local_rank = hvd.rank(), hvd.size(), hvd.local_rank()
    else:
        world = MPI.COMM_WORLD
        rank, size, local_rank = world.rank, world.size, world.Split_type(MPI.COMM_TYPE_SHARED).rank
    gpus = tf.config.list_physical_devices("GPU")
    if gpus:
        gpu = gpus[local_rank % len(gpus)]
        tf.config.set_visible_devices(gpu, "GPU")
        tf.config.experimental.set_memory_growth(gpu, True)
    return rank, size


def load_images(arguments, rank, size):
    """Returns this rank's endless batches, the number of classes, and the number of images in the whole set."""
    shape = (arguments.image_size, arguments.image_size)
    if arguments.data_dir:
        images = tf.keras.utils.image_dataset_from_directory(
            arguments.data_dir, batch_size=None, image_size=shape, seed=0
        )
        classes, total = len(images.class_names), len(images.file_paths)
        images = images.repeat().shard(size, rank).map(lambda image, label: (image / 255, label))
    else:
        classes, total = SYNTHETIC_CLASSES, SYNTHETIC_IMAGES

        def synthetic(index):
            label = tf.cast(index % classes, tf.int32)
            noise = tf.random.stateless_uniform((*shape, 3), seed=[index, 0])
            return (noise + tf.cast(label, tf.float32) / classes) / 2, label

        images = tf.data.Dataset.range(total).repeat().shard(size, rank).map(synthetic)
    return images.batch(arguments.batch_size, drop_remainder=True).prefetch(2), classes, total


def build_model(arguments, classes):
    layers = tf.keras.layers
    stack = [layers.Input((arguments.image_size, arguments.image_size, 3))]
    for convolutions, filters in zip(CONVOLUTIONS[arguments.layers], FILTERS):
        for _ in range(convolutions):
            stack.append(layers.Conv2D(filters, 3, padding="same", activation="relu", kernel_initializer="he_normal"))
        stack.append(layers.MaxPooling2D(padding="same"))
    width = 4096 if arguments.image_size >= 224 else 512
    stack += [layers.Flatten(), layers.Dense(width, "relu"), layers.Dense(width, "relu"), layers.Dense(classes)]
    return tf.keras.Sequential(stack)


def make_train_step(model, size):
    optimizer = tf.keras.optimizers.SGD(0.001, momentum=0.9)
    variables = model.trainable_variables

    def forward(images, labels):
        with tf.GradientTape() as tape:
            logits = model(images, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        return loss, tape

    @tf.function
    def horovod_step(images, labels):
        loss, tape = forward(images, labels)
        optimizer.apply_gradients(zip(hvd.DistributedGradientTape(tape).gradient(loss, variables), variables))
        return loss

    @tf.function
    def compute_gradients(images, labels):
        loss, tape = forward(images, labels)
        return loss, tf.concat([tf.reshape(part, [-1]) for part in tape.gradient(loss, variables)], 0)

    @tf.function
    def apply_gradients(total):
        parts = tf.split(total / size, [int(np.prod(variable.shape)) for variable in variables])
        optimizer.apply_gradients([(tf.reshape(part, v.shape), v) for part, v in zip(parts, variables)])

    def mpi4py_step(images, labels):
        loss, gradients = compute_gradients(images, labels)
        total = gradients.numpy()
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, total)
        apply_gradients(total)
        return loss

    return horovod_step if hvd else mpi4py_step


def main():
    arguments = parse_arguments()
    rank, size = join_job()
    tf.keras.utils.set_random_seed(0)  # Every rank starts from the same weights.
    batches, classes, total = load_images(arguments, rank, size)
    train_step = make_train_step(build_model(arguments, classes), size)
    steps = arguments.num_iter
    if arguments.iter_unit == "epoch":
        steps *= max(1, total // (arguments.batch_size * size))

    losses = []
    for step, (images, labels) in enumerate(itertools.islice(batches, steps), start=1):
        losses.append((step, float(train_step(images, labels))))
        if rank == 0 and (step % 5 == 0 or step == steps):
            print(f"step {step}/{steps}  loss {losses[-1][1]:.6f}", flush=True)

    if rank == 0 and arguments.log_dir:
        os.makedirs(arguments.log_dir, exist_ok=True)
        with open(os.path.join(arguments.log_dir, "loss.csv"), "w", newline="") as log:
            csv.writer(log).writerows([("step", "loss"), *losses])


if __name__ == "__main__":
    main()
