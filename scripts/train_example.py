"""Train the model of `unflow serve --example`: python scripts/train_example.py

It needs TensorFlow. The click log is synthetic: people click on what they are interested in, on what
their city likes, and on what is cheap.
"""

import shutil
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

FOLDER = Path(__file__).resolve().parent.parent / "src" / "unflow" / "example" / "ranker"
CATEGORIES = ["books", "cameras", "games", "garden", "music", "shoes", "tea", "toys"]
CITIES = ["beijing", "berlin", "hangzhou", "lagos", "lima", "osaka"]
CITY_BUCKETS, WIDTH, STEPS, BATCH = 64, 8, 1500, 256

rng = np.random.default_rng(0)
TASTES = rng.normal(0, 0.5, (len(CITIES), len(CATEGORIES)))


def click_log(size):
    city, category = rng.integers(len(CITIES), size=size), rng.integers(len(CATEGORIES), size=size)
    interests = [rng.permutation(len(CATEGORIES))[: rng.integers(4)] for _ in range(size)]
    price = rng.lognormal(3, 1, size).astype(np.float32)
    interested = np.array([item in liked for item, liked in zip(category, interests)])
    logit = 3 * interested + TASTES[city, category] - 0.6 * np.log1p(price)
    features = {
        "city": np.take(CITIES, city),
        "interests": ["|".join(np.take(CATEGORIES, liked)) for liked in interests],
        "category": np.take(CATEGORIES, category),
        "price": price,
    }
    return features, rng.random(size) < 1 / (1 + np.exp(-logit))


def rank(inputs):
    vocabulary = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(CATEGORIES, np.arange(1, len(CATEGORIES) + 1)), 0
    )
    categories = tf.get_variable("categories", [len(CATEGORIES) + 1, WIDTH])
    cities = tf.get_variable("cities", [CITY_BUCKETS, WIDTH])
    item = tf.gather(categories, vocabulary.lookup(inputs["category"]))
    city = tf.gather(cities, tf.strings.to_hash_bucket_fast(inputs["city"], CITY_BUCKETS))
    liked = vocabulary.lookup(tf.sparse.to_dense(tf.string_split(inputs["interests"], "|"), ""))
    user = tf.reduce_sum(tf.gather(categories, liked) * tf.cast(liked > 0, tf.float32)[..., None], 1)
    features = tf.concat([user * item, city * item, tf.log1p(inputs["price"])[:, None]], 1)
    return dense("logit", tf.nn.relu(dense("hidden", features, 2 * WIDTH + 1, 16)), 16, 1)[:, 0]


def dense(name, x, rows, columns):
    bias = tf.get_variable(f"{name}/bias", [columns], initializer=tf.zeros_initializer())
    return tf.matmul(x, tf.get_variable(f"{name}/kernel", [rows, columns])) + bias


def placeholders():
    inputs = {name: tf.placeholder(tf.string, [None], name) for name in ("city", "interests", "category")}
    return inputs | {"price": tf.placeholder(tf.float32, [None], "price")}


def train():
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        inputs, clicked = placeholders(), tf.placeholder(tf.float32, [None])
        loss = tf.losses.sigmoid_cross_entropy(clicked, rank(inputs))
        step = tf.train.AdamOptimizer(0.01).minimize(loss)
        session.run([tf.global_variables_initializer(), tf.tables_initializer()])
        for number in range(STEPS + 1):
            features, clicks = click_log(BATCH)
            feeds = {inputs[name]: values for name, values in features.items()} | {clicked: clicks}
            _, value = session.run([step, loss], feeds)
            if number % 500 == 0:
                print(f"step {number}: loss {value:.3f}")
        return session.run({variable.name: variable for variable in tf.trainable_variables()})


def export(weights):
    """From a graph of its own, which has no optimizer in it."""
    shutil.rmtree(FOLDER, ignore_errors=True)
    with tf.Graph().as_default(), tf.Session() as session:
        inputs = placeholders()
        outputs = {"score": tf.sigmoid(rank(inputs), "score")}
        for variable in tf.global_variables():
            variable.load(weights[variable.name], session)
        tf.saved_model.simple_save(session, str(FOLDER), inputs, outputs, tf.tables_initializer())


if __name__ == "__main__":
    export(train())
