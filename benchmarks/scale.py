"""How start-up, latency and memory grow with a recommender's size: `python scale.py FOLDER`.

It exports models of 100 and 400 features, and with tables of 0.5 and 2 GB, which need 3 GB in FOLDER.
"""

import subprocess
import sys
from pathlib import Path

from workloads import columns, export_v1, ids, record, tf, tower, v1, workload


def recommender(name, features, rows):
    def export(path):
        def build():
            inputs = {f"c{at}": v1.placeholder(tf.string, [None]) for at in range(features)}
            hashed = [columns.categorical_column_with_hash_bucket(key, rows) for key in inputs]
            x = columns.input_layer(inputs, [columns.embedding_column(each, 16) for each in hashed])
            return inputs, {"probs": tf.sigmoid(v1.layers.dense(tower(x, [64]), 1))}

        export_v1(path, build)
        return lambda n: {f"c{at}": ids(n) for at in range(features)}

    export.__name__ = name
    workload(1, 128)(export)
    return name


def main():
    folder = Path(sys.argv[1])
    sizes = {
        "features_100": (100, 1000),
        "features_400": (400, 1000),
        "table_512MB": (1, 2**23),
        "table_2GB": (1, 2**25),
    }
    for name, size in sizes.items():
        if not (folder / name / "cases.jsonl.xz").exists():
            record(recommender(name, *size), folder / name)
    compare = Path(__file__).with_name("compare.py")
    subprocess.run(
        [sys.executable, compare, folder, *sizes, "--engines", "unflow,tensorflow", "--rounds", "3"],
        check=True,
    )


if __name__ == "__main__":
    main()
