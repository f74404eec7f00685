"""Train a character RNN twice: on tf.TensorArray, and with its arrays on disk.

Both run the same tf.while_loop from the same weights, so their losses agree. The text is the
language reference that ships with Python. Needs: pip install ".[tensorflow]"
"""

import argparse
from pydoc_data.topics import topics

import numpy as np
import tensorflow as tf

import tastore.tensorflow

BYTES, HIDDEN, BATCH = 256, 128, 32


class CharacterRnn(tf.Module):
    def __init__(self, make_array):
        self.make_array = make_array
        rng = np.random.default_rng(0)

        def weights(rows, columns):
            return tf.Variable(rng.normal(0, 0.05, (rows, columns)), dtype=tf.float32)

        self.embedding = weights(BYTES, HIDDEN)
        self.recurrent = weights(HIDDEN, HIDDEN)
        self.readout = weights(HIDDEN, BYTES)
        self.optimizer = tf.keras.optimizers.Adam(1e-2, global_clipnorm=1.0)

    def loss(self, text):
        """Return the cross-entropy of each next byte of `text`, whose axes are time and batch."""
        length = len(text) - 1
        inputs, states = self.make_array(tf.float32, length), self.make_array(tf.float32, length)
        inputs = inputs.unstack(tf.one_hot(text[:-1], BYTES) @ self.embedding)

        def step(time, state, states):
            state = tf.tanh(inputs.read(time) + state @ self.recurrent)
            return time + 1, state, states.write(time, state)

        _, _, states = tf.while_loop(
            lambda time, *_: time < length, step, (0, tf.zeros((BATCH, HIDDEN)), states)
        )
        logits = states.stack() @ self.readout
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(text[1:], logits))

    @tf.function
    def train(self, text):
        variables = [self.embedding, self.recurrent, self.readout]
        with tf.GradientTape() as tape:
            loss = self.loss(text)
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100, help="training steps")
    parser.add_argument("--length", type=int, default=48, help="bytes in a sequence")
    options = parser.parse_args()
    length = options.length
    corpus = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    # The port: another constructor, and a scope around each call of the traced function.
    in_memory, on_disk = CharacterRnn(tf.TensorArray), CharacterRnn(tastore.tensorflow.TensorArray)

    print(f"Loss in nats per byte, on {len(corpus):,} bytes of text")
    print(f"{'step':>6}{'tf.TensorArray':>16}{'tastore':>10}")
    rng = np.random.default_rng(0)
    for step in range(options.steps + 1):
        starts = rng.integers(len(corpus) - length, size=BATCH)
        text = tf.constant(corpus[starts + np.arange(length + 1)[:, None]])
        with tastore.tensorflow.scope():
            losses = in_memory.train(text), on_disk.train(text)
        if step % max(1, options.steps // 10) == 0:
            print(f"{step:>6}{losses[0]:>16.4f}{losses[1]:>10.4f}")
    gap = np.abs(in_memory.recurrent - on_disk.recurrent).max()
    print(f"Largest difference between the two models' recurrent weights: {gap:.1e}")


if __name__ == "__main__":
    main()
