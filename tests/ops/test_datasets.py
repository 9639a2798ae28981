import numpy as np
import pytest
from oracle import check, check_saved_model, strings, tf

import unflow

Dataset = tf.data.Dataset
WORDS = strings([b"ant", b"bee", b"0", b"6", b"8", b"", b"cat\0", b"dog", b"ANT"])


def numbered(dataset):
    return tf.data.experimental.index_table_from_dataset(dataset)


@pytest.mark.parametrize(
    "table",
    [
        lambda: numbered(Dataset.from_tensor_slices(WORDS[::2]).prefetch(2)),
        lambda: numbered(Dataset.range(0, 20, 2).map(tf.as_string, 2).skip(1).take(3).take(-1)),
        lambda: numbered(Dataset.from_tensors("dog").concatenate(Dataset.from_tensor_slices(WORDS[:3]))),
        lambda: tf.data.experimental.table_from_dataset(
            Dataset.from_tensor_slices((WORDS, np.arange(9.0, dtype="f"))).filter(lambda _, x: x > 2),
            default_value=-1.0,
            key_dtype=tf.string,
        ),
    ],
)
def test_a_dataset_fills_a_table(table):
    check(lambda x: table().lookup(x), WORDS, shapes=[[None]])


def test_a_saved_table_is_filled_from_the_lines_of_its_asset(tmp_path):
    (tmp_path / "words.txt").write_bytes(b"ANT\r\n\nB\ree\nDOG")
    model = tf.Module()
    model.file = tf.saved_model.Asset(str(tmp_path / "words.txt"))

    class FromAsset(tf.lookup.KeyValueTensorInitializer):
        def initialize(self, table):
            if tf.executing_eagerly():
                return None
            lines = tf.data.TextLineDataset(model.file)
            pairs = lines.enumerate().map(lambda n, x: (tf.strings.lower(x), n))
            return tf.raw_ops.InitializeTableFromDataset(
                table_handle=table.resource_handle, dataset=pairs._variant_tensor
            )

    model.table = tf.lookup.StaticHashTable(FromAsset([""], np.int64([0])), -1)
    serve = tf.function(lambda x: model.table.lookup(x), [tf.TensorSpec([None], tf.string)])
    tf.saved_model.save(model, tmp_path / "model", serve)
    check_saved_model(tmp_path / "model", {"x": WORDS})


def test_a_dataset_cannot_read_outside_the_model(tmp_path):
    (tmp_path / "outside.txt").write_text("ant\n")
    with tf.Graph().as_default() as graph:
        numbered(tf.data.TextLineDataset(str(tmp_path / "outside.txt")))
        initialiser = tf.compat.v1.tables_initializer().name
    tf.io.write_graph(graph, str(tmp_path / "model"), "graph.pb", as_text=False)
    with pytest.raises(unflow.Error, match="outside"):
        unflow.load(tmp_path / "model/graph.pb").run([], targets=[initialiser])
