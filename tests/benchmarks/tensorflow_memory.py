"""Peak memory and time of traced loops, with tf.TensorArray and with tastore's stand-in.

    python tests/benchmarks/tensorflow_memory.py

Each side of a comparison has a process of its own. The exit status is 1 if the two give different
results, or if the stand-in misses a target.
"""

import argparse
import functools
import json
import math
import resource
import statistics
import subprocess
import sys
import time

from timing import report

# What each program does, and the most memory that the stand-in may take as a share of TensorFlow's.
PROGRAMS = {
    "replay": ("Write all steps, then read them one by one", 0.1),
    "replay_gradient": ("The same, with a gradient that needs no element", 0.1),
    "stack": ("Write all steps, then `stack` them", 1.1),
    "rnn": ("Train an RNN whose inputs and outputs are arrays", 1.1),
    "recurrence": ("Train an RNN that reads each state back from its array", None),
}


def programs(tf, make, shape):
    """Return the programs by name. Each takes the number of steps and gives one number."""
    weights = tf.Variable(tf.random.stateless_normal([shape[1]] * 2, [0, 0]) / shape[1] ** 0.5)
    start = tf.Variable(tf.random.stateless_normal(shape, [0, 1]))

    def written(steps):
        states, state = make(tf.float32, steps), tf.identity(start)
        for step in tf.range(steps):
            state = state + 0.001
            states = states.write(step, state)
        return states

    def replay(steps):
        states, total = written(steps), 0.0
        for step in tf.range(steps):
            total += tf.reduce_mean(states.read(steps - 1 - step))
        return total

    def rnn(steps):
        inputs = make(tf.float32, steps).unstack(
            tf.random.stateless_normal([steps, *shape], [1, 0])
        )
        states, state = make(tf.float32, steps), tf.identity(start)
        for step in tf.range(steps):
            state = tf.tanh((inputs.read(step) + state) @ weights)
            states = states.write(step, state)
        return tf.reduce_mean(states.stack() ** 2)

    def recurrence(steps):
        states = make(tf.float32, steps + 1).write(0, start)
        for step in tf.range(steps):
            states = states.write(step + 1, tf.tanh(states.read(step) @ weights + start))
        return tf.reduce_mean(states.read(steps) ** 2)

    def gradient_norm(program, variable):
        def differentiated(steps):
            with tf.GradientTape() as tape:
                loss = program(steps)
            return tf.norm(tape.gradient(loss, variable))

        return differentiated

    return {
        "replay": replay,
        "replay_gradient": gradient_norm(replay, start),
        "stack": lambda steps: tf.reduce_mean(written(steps).stack()),
        "rnn": gradient_norm(rnn, weights),
        "recurrence": gradient_norm(recurrence, weights),
    }


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def measure(name, kind, options):
    import tensorflow as tf

    from tastore.tensorflow import TensorArray, scope

    on_disk = functools.partial(TensorArray, directory=options.directory)
    make = on_disk if kind == "tastore" else tf.TensorArray
    program = tf.function(programs(tf, make, options.shape)[name])

    def run(steps):
        started = time.perf_counter()
        with scope():
            result = float(program(tf.constant(steps)))
        return result, time.perf_counter() - started, peak_mib()

    *_, before = run(2)
    results, seconds, peaks = zip(*(run(options.steps) for _ in range(options.rounds)), strict=True)
    found = {"mib": peaks[0] - before, "seconds": statistics.median(seconds), "result": results[0]}
    print(json.dumps(found))


def in_a_process(name, kind):
    command = [sys.executable, __file__, *sys.argv[1:], "--measure", name, kind]
    return json.loads(subprocess.check_output(command))


def compare(options):
    """Print the table, and return each claim with whether it holds."""
    element_kib = 4 * math.prod(options.shape) / 2**10
    print(
        f"{options.steps:,} steps of {element_kib:,.0f} KiB. MiB is the peak RSS that a run adds."
        "\n\n| | MiB, `tf.TensorArray` | MiB, tastore | Time against `tf.TensorArray` |"
        "\n|---|---:|---:|---:|"
    )
    checks = {}
    for name in options.only:
        title, target = PROGRAMS[name]
        theirs, ours = in_a_process(name, "tensorflow"), in_a_process(name, "tastore")
        ratio = ours["seconds"] / theirs["seconds"]
        print(f"| {title} | {theirs['mib']:,.0f} | {ours['mib']:,.0f} | {ratio:.1f} |", flush=True)
        is_same = math.isclose(ours["result"], theirs["result"], rel_tol=1e-4)
        checks[f"{name} gives TensorFlow's result"] = is_same
        if target:
            is_within = ours["mib"] <= target * theirs["mib"]
            checks[f"{name} takes at most {target} times TensorFlow's memory"] = is_within
    return checks


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3, help="the time is their median")
    parser.add_argument("--shape", type=int, nargs=2, default=[256, 256], help="of an element")
    parser.add_argument("--directory", help="a folder on a real disk, for the arrays")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure, options)
    return report(compare(options))


if __name__ == "__main__":
    sys.exit(main())
