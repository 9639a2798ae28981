import struct

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_same, check, load_graph

raw = tf.raw_ops
SUFFIXES = {1: "", 2: "2D", 3: "3D"}
precisions = st.sampled_from([np.complex64, np.complex128])


def waves(*shape, dtype=np.float32):
    values = np.random.default_rng(sum(shape)).uniform(-1, 1, (2, *shape))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


@given(st.lists(st.integers(0, 7), min_size=3, max_size=4), precisions)
def test_complex_transforms(shape, dtype):
    names = [name + suffix for name in ("FFT", "IFFT") for suffix in SUFFIXES.values()]
    check(lambda x: [getattr(raw, name)(input=x) for name in names], waves(*shape, dtype=dtype))


@given(st.integers(0, 2), st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(0, 2), precisions)
def test_real_transforms(batch, lengths, spare, dtype):
    x, suffix = waves(batch, *np.add(lengths, spare), dtype=dtype), SUFFIXES[len(lengths)]
    check(
        lambda x, lengths: [
            getattr(raw, "RFFT" + suffix)(input=tf.math.real(x), fft_length=lengths, Tcomplex=dtype),
            getattr(raw, "IRFFT" + suffix)(input=x, fft_length=lengths, Treal=x.dtype.real_dtype),
        ],
        x,
        np.int32(lengths),
    )


@pytest.mark.parametrize("lengths", [[9], [-1], [4, 4]])
def test_bad_transform_lengths_are_errors(lengths):
    check(lambda x, n: raw.RFFT(input=x, fft_length=n), waves(2, 8), np.int32(lengths), fails=True)


@pytest.mark.parametrize("name", ["FFT", "IFFT", "RFFT", "IRFFT"])
def test_transforms_over_any_axes_agree_with_those_over_the_last(name):
    """TensorFlow has no CPU kernel for the former."""
    x = waves(6, 3, 4, dtype=np.float32 if name == "RFFT" else np.complex64)
    with tf.Graph().as_default() as graph:
        y = getattr(raw, f"{name}ND")(input=x, fft_length=[6, 4], axes=[0, -1])
    want = getattr(raw, f"{name}2D")(
        input=x.swapaxes(0, 1), **({"fft_length": [6, 4]} if "R" in name else {})
    )
    assert_same(load_graph(graph).run([y.name])[0], want.numpy().swapaxes(0, 1))


@given(st.integers(0, 20), st.integers(1, 3), st.sampled_from([-1, 1, 4]), st.sampled_from([-1, 0, 9]))
def test_wav_files_are_written_and_read(length, channels, desired_channels, desired_samples):
    def build(audio):
        data = raw.EncodeWav(audio=audio, sample_rate=22050)
        return data, raw.DecodeWav(
            contents=data, desired_channels=desired_channels, desired_samples=desired_samples
        )

    check(build, np.round(waves(length, channels) * 80_000) / 65536)


def chunk(kind, contents):
    return kind + struct.pack("<I", len(contents)) + contents


PCM = struct.pack("<HHIIHH", 1, 2, 8000, 32000, 4, 16)
FORMAT, DATA = chunk(b"fmt ", PCM), chunk(b"data", bytes(range(100, 140)))


def wav(body):
    return chunk(b"RIFF", b"WAVE" + body)


def test_other_wav_chunks_are_passed_over():
    data = wav(chunk(b"JUNK", b"abcd") + chunk(b"fmt ", PCM + b"\0\0") + chunk(b"LIST", b"ab") + DATA)
    check(lambda x: raw.DecodeWav(contents=x), data)


@pytest.mark.parametrize(
    "data",
    [b"", b"OggS" * 9, wav(FORMAT), wav(DATA), wav(FORMAT + DATA)[:-3], wav(FORMAT + DATA + DATA),
     wav(chunk(b"fmt ", PCM[:-2] + b"\x08\0") + DATA), wav(FORMAT + chunk(b"data", bytes(42))),
     wav(FORMAT + chunk(b"data", b"") + struct.pack("<4h", 5, 5, -5, -5))],
    ids=["empty", "other", "no data", "no format", "truncated", "twice", "8 bits", "half a frame", "unsized"],
)  # fmt: skip
def test_a_bad_wav_file_is_an_error(data):
    check(lambda x: raw.DecodeWav(contents=x), data, shapes=[[]], fails=True)


@given(st.integers(0, 300), st.integers(1, 2), st.integers(2, 70), st.integers(1, 90), st.booleans())
def test_spectrograms(length, channels, window, stride, squared):
    options = {"window_size": window, "stride": stride, "magnitude_squared": squared}
    check(lambda x: raw.AudioSpectrogram(input=x, **options), waves(length, channels))


@given(
    st.sampled_from([2, 17, 257]),
    st.sampled_from([4000, 8000, 16000, 44100]),
    st.sampled_from([0.0, 20.0, 300.0]),
    st.integers(13, 40),
    st.integers(1, 13),
)
def test_mfcc(bins, rate, lowest, bands, count):
    options = {
        "lower_frequency_limit": lowest,
        "filterbank_channel_count": bands,
        "dct_coefficient_count": count,
    }
    check(
        lambda x, rate: raw.Mfcc(spectrogram=x, sample_rate=rate, **options),
        waves(2, 3, bins) ** 2,
        np.int32(rate),
    )
