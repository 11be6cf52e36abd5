"""Time and bandwidth of Horovod's allreduce over a range of sizes.

mpiprof -np 2 benchmarks/horovod/allreduce.py --max-bytes 67108864
"""

import argparse
import json
import statistics
import timeit

import horovod.tensorflow as hvd
import tensorflow as tf

FLOAT_BYTES = 4
WARM_UP = 2


def measure(size, repeats):
    # A variable, and a result that is one number: neither constant folding nor a copy to the host is timed.
    tensor = tf.Variable(tf.ones([size // FLOAT_BYTES]))

    @tf.function
    def allreduce():
        return hvd.allreduce(tensor, op=hvd.Sum, name=f"bytes_{size}")[-1]

    for _ in range(WARM_UP):
        if allreduce().numpy() != hvd.size():
            raise SystemExit(f"the allreduce of {size} bytes gave a wrong sum")
    seconds = statistics.median(timeit.repeat(lambda: allreduce().numpy(), number=1, repeat=repeats))
    # Each rank must send and receive 2 (n - 1) / n of the tensor: that rate can be held against a link's.
    bus_rate = size / seconds * 2 * (hvd.size() - 1) / hvd.size()
    return {"bytes": size, "seconds": seconds, "bytes_per_second": size / seconds, "bus_bytes_per_second": bus_rate}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--max-bytes", type=int, default=2**26, help="sizes grow fourfold from 4 bytes up to this")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.max_bytes < FLOAT_BYTES or arguments.repeats < 1:
        parser.error("--max-bytes must be at least 4, and --repeats at least 1")
    hvd.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[hvd.local_rank() % len(gpus)], "GPU")
    tf.get_logger().setLevel("ERROR")  # A function for each size looks like retracing.

    sizes = [2**power for power in range(2, arguments.max_bytes.bit_length(), 2)]
    rows = [measure(size, arguments.repeats) for size in sizes]
    if hvd.rank() == 0 and arguments.json:
        print(json.dumps({"ranks": hvd.size(), "sizes": rows}))
    elif hvd.rank() == 0:
        print(f"{'bytes':>12} {'median ms':>10} {'MB/s':>10} {'bus MB/s':>10}")
        for size, seconds, rate, bus_rate in (row.values() for row in rows):
            print(f"{size:>12,} {seconds * 1e3:>10.3f} {rate / 1e6:>10.2f} {bus_rate / 1e6:>10.2f}")


if __name__ == "__main__":
    main()
