"""Measure what int8 and bfloat16 cost two pretrained text models, on sentences that calibration did not see.

    python accuracy.py FOLDER [--precision int8] [--tolerance T]

The first run downloads the models from the Hugging Face hub and exports them to FOLDER, for which it needs
tensorflow-cpu, tf-keras and transformers<5. Later runs need only unflow and tokenizers.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import sentences

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH = 16


def export(name, folder):
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import tensorflow as tf
    import transformers
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from transformers.modeling_tf_pytorch_utils import load_pytorch_state_dict_in_tf2_model

    kind = transformers.TFAutoModel if name == MINILM else transformers.TFAutoModelForSequenceClassification
    model = kind.from_config(transformers.AutoConfig.from_pretrained(name))
    model.build_in_name_scope()
    load_pytorch_state_dict_in_tf2_model(model, load_file(hf_hub_download(name, "model.safetensors")))

    def answer(input_ids, attention_mask):
        result = model(input_ids=input_ids, attention_mask=attention_mask)
        if name == SST2:
            return {"logits": result.logits}
        mask = tf.cast(attention_mask, tf.float32)[..., None]
        mean = tf.reduce_sum(result.last_hidden_state * mask, 1) / tf.reduce_sum(mask, 1)
        return {"embedding": tf.math.l2_normalize(mean, 1)}

    module = tf.Module()
    module.weights = list(model.variables)
    inputs = [tf.TensorSpec([None, None], tf.int32, key) for key in ("input_ids", "attention_mask")]
    module.serve = tf.function(answer, input_signature=inputs, autograph=False)
    tf.saved_model.save(module, str(folder / "1"), signatures=module.serve)
    transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer.save(str(folder / "tokenizer.json"))


def requests(folder, texts):
    """Batches of sentences of about the same length."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(128)
    texts = sorted(texts, key=len)
    batches = (tokenizer.encode_batch(texts[at : at + BATCH]) for at in range(0, len(texts), BATCH))
    return [
        {
            "input_ids": np.int32([each.ids for each in batch]),
            "attention_mask": np.int32([each.attention_mask for each in batch]),
        }
        for batch in batches
    ]


def answers(model, batches):
    started = time.process_time()
    results = np.concatenate([next(iter(model.predict(each).values())) for each in batches])
    return results, time.process_time() - started


def measure(name, folder, arguments):
    import unflow

    seen, unseen = sentences.for_calibration(), sentences.held_out(arguments.sentences)
    exact = unflow.load(folder, threads=1)
    exact.compile()
    started = time.process_time()
    narrow = unflow.load(
        folder,
        threads=1,
        precision=arguments.precision,
        calibration=requests(folder, seen),
        tolerance=arguments.tolerance,
    )
    print(
        f"\n{name}: loaded and calibrated on {len(seen)} sentences in {time.process_time() - started:.1f} s"
    )
    print(narrow.calibration)
    for kind, texts in unseen.items():
        (want, before), (got, after) = (answers(each, requests(folder, texts)) for each in (exact, narrow))
        if name == MINILM:
            cosines = (got * want).sum(1)
            kept = f"mean cosine {cosines.mean():.4f}, least {cosines.min():.4f}"
        else:
            kept = f"{(got.argmax(1) == want.argmax(1)).mean():.2%} of the labels kept"
        print(f"{len(texts):,} {kind}: {kept}, {before / after:.2f}x as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--tolerance", type=float)
    parser.add_argument("--sentences", type=int, default=1000, help="how many of each kind to measure on")
    parser.add_argument("--only", default="", help="a part of one model's name")
    arguments = parser.parse_args()
    for name in (each for each in (MINILM, SST2) if arguments.only.lower() in each.lower()):
        folder = arguments.folder / name.partition("/")[2]
        if not (folder / "tokenizer.json").exists():
            export(name, folder)
        measure(name, folder, arguments)
