"""A small DLRM-style recommender on synthetic clicks, with its embeddings sharded over ranks.

The dense layers are replicated. Each rank owns some embedding rows, and fetches the rest by
all-to-all. It fails unless the loss falls and every example is scored as one process would.
"""

import argparse

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

TABLES, ROWS, WIDTH, DENSE_FEATURES, HIDDEN = 4, 24, 8, 5, 16


def make_clicks(seed, count):
    truth, random = np.random.RandomState(0), np.random.RandomState(seed + 1)
    appeal, slope = truth.normal(size=TABLES * ROWS), truth.normal(size=DENSE_FEATURES)
    ids = (random.randint(ROWS, size=(count, TABLES)) + ROWS * np.arange(TABLES)).astype("int32")
    dense = random.normal(size=(count, DENSE_FEATURES)).astype("float32")
    clicked = appeal[ids].sum(axis=1) + dense @ slope / 2 > 0
    return dense, ids, clicked.astype("float32")


class Recommender:
    def __init__(self, sharding):
        random = np.random.RandomState(0)

        def variable(*shape):
            return tf.Variable(random.normal(scale=shape[0] ** -0.5, size=shape), dtype="float32")

        self.bottom = variable(DENSE_FEATURES, WIDTH)
        self.hidden = variable((TABLES + 1) * (WIDTH + TABLES + 1), HIDDEN)
        self.top = variable(HIDDEN, 1)
        self.replicated = [self.bottom, self.hidden, self.top]

        ids = np.arange(TABLES * ROWS)
        self.owners = ((ids if sharding == "row" else ids // ROWS) % hvd.size()).astype("int32")
        self.places = np.array([(self.owners[:i] == self.owners[i]).sum() for i in ids], "int32")
        rows = random.normal(scale=0.1, size=(len(ids), WIDTH)).astype("float32")
        self.shard = tf.Variable(rows[self.owners == hvd.rank()])

    def look_up(self, ids):
        flat = tf.reshape(ids, [-1])
        owners = tf.gather(self.owners, flat)
        order = tf.argsort(owners, stable=True)
        counts = tf.reduce_sum(tf.one_hot(owners, hvd.size(), dtype=tf.int32), axis=0)
        asked, asked_counts = hvd.alltoall(tf.gather(flat, order), splits=counts)
        found = tf.gather(self.shard, tf.gather(self.places, asked))
        rows, _ = hvd.alltoall(found, splits=asked_counts)
        return tf.reshape(tf.gather(rows, tf.argsort(order)), [-1, TABLES, WIDTH])

    def whole_table(self):
        table = np.empty((TABLES * ROWS, WIDTH), "float32")
        table[np.argsort(self.owners, kind="stable")] = hvd.allgather(self.shard).numpy()
        return table

    def score(self, dense, rows):
        features = tf.concat([tf.nn.relu(dense @ self.bottom)[:, None], rows], axis=1)
        pairs = tf.matmul(features, features, transpose_b=True)
        joined = tf.reshape(tf.concat([features, pairs], axis=2), [-1, self.hidden.shape[0]])
        return (tf.nn.relu(joined @ self.hidden) @ self.top)[:, 0]


def train(model, options):
    @tf.function(autograph=False)
    def step(dense, ids, clicked):
        with tf.GradientTape() as tape:
            logits = model.score(dense, model.look_up(ids))
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(clicked, logits))
        *gradients, of_shard = tape.gradient(loss, [*model.replicated, model.shard])
        for variable, gradient in zip(model.replicated, hvd.grouped_allreduce(gradients)):
            variable.assign_sub(options.rate * gradient)
        # A row is in few examples of a batch, so it takes a longer step.
        model.shard.assign_sub(40 * options.rate / hvd.size() * tf.convert_to_tensor(of_shard))
        return hvd.allreduce(loss)

    seeds = (number * hvd.size() + hvd.rank() for number in range(1, options.steps + 1))
    return [float(step(*make_clicks(seed, options.batch_size))) for seed in seeds]


def evaluate(model, options):
    """The last batch is short, and leaves the last ranks with few examples or none."""
    stride = options.batch_size * hvd.size()
    dense, ids, clicked = make_clicks(0, 2 * stride + options.last_batch)
    scores = []
    for start in range(hvd.rank() * options.batch_size, 3 * stride, stride):
        mine = slice(start, start + options.batch_size)
        scores.append(hvd.allgather(model.score(dense[mine], model.look_up(ids[mine]))))
    scores = np.concatenate(scores)
    alone = model.score(dense, model.whole_table()[ids])
    np.testing.assert_allclose(scores, alone, atol=1e-3, err_msg="Sharding changed the scores")
    return np.mean((scores > 0) == clicked)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sharding", choices=["row", "table"], default="row")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--last-batch", type=int, default=69, help="examples, over all ranks")
    parser.add_argument("--rate", type=float, default=0.3)
    options = parser.parse_args()

    hvd.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[hvd.local_rank() % len(gpus)], "GPU")
    tf.config.experimental.enable_tensor_float_32_execution(False)

    model = Recommender(options.sharding)
    losses = train(model, options)
    accuracy = evaluate(model, options)
    first, last = losses[0], np.mean(losses[-5:])
    print(f"loss {first:.3f} -> {last:.3f}, accuracy {accuracy:.3f}")
    assert last < first / 2, f"The loss did not fall by half: {first:.3f} -> {last:.3f}"
    assert accuracy > 0.75, f"The accuracy is only {accuracy:.3f}"


if __name__ == "__main__":
    main()
