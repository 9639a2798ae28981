"""Strings that are passed where they lie must give what the usual way gives."""

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from serving import harness, models

from unflow import Error, proto
from unflow.proto import serving as pb
from unflow.proto.request_views import EasRequest, ServingRequest
from unflow.serving import proto_calls
from unflow.serving.servable import Source
from unflow.serving.settings import Settings
from unflow.serving.versions.catalog import Catalog
from unflow.wire.scanned_requests import ScannedRequest

INPUTS = {
    "words": np.array([[b"", b"\xff\0", b"a"], [b"b" * 127, b"c" * 128, b"d" * 20_000]], object),
    "title": np.array([b"1.5", b"-2"], object),
    "ids": np.int32([1, 0]),
}
ANSWER = {"joined": [b"|".join(row) for row in INPUTS["words"]], "number": [21.5, 8]}


@pytest.fixture(scope="module")
def servables():
    """With the packed plan, and without."""
    path, catalog = str(models.many_strings()), Catalog(Settings())
    source = Source("m", 1, path, path, 0)
    catalog.load(source)
    return catalog.servables[source], catalog.open(source, 1)


def serialized(protocol, inputs, **options):
    if protocol == "EAS":
        return harness.eas_request(inputs, **options)
    return harness.grpc_request("m", inputs, **options).SerializeToString()


def decoded(servable, protocol, data):
    if protocol == "EAS":
        return proto_calls.eas_predict(servable, EasRequest.FromString(data))
    return proto_calls.predict(servable, ServingRequest.FromString(data))


def outcome(servable, protocol, data):
    try:
        reply = decoded(servable, protocol, data).run(servable, "Predict")
    except DecodeError:
        return None
    except Error as error:
        return error.code, str(error)
    return harness.lists((proto if protocol == "EAS" else pb).PredictResponse.FromString(reply))


@pytest.mark.parametrize("protocol", ["EAS", "gRPC"])
class TestBothProtocols:
    def test_strings_of_any_length_and_content_arrive(self, servables, protocol):
        call = decoded(servables[0], protocol, serialized(protocol, INPUTS))
        assert type(call.inputs) is ScannedRequest
        assert {
            name: y.tolist() for name, y in servables[0].packed.predict_scanned(call.inputs).items()
        } == ANSWER

    def test_an_output_filter_is_honoured(self, servables, protocol):
        data = serialized(protocol, INPUTS, outputs=["number"])
        assert outcome(servables[0], protocol, data) == {"number": ANSWER["number"]}

    @pytest.mark.parametrize(
        ("changes", "words"),
        [({"title": [b"1", b"two"]}, "two"), ({"ids": None}, "'ids'"), ({"title": None}, "'title'")],
    )
    def test_errors_name_their_cause(self, servables, protocol, changes, words):
        inputs = {name: value for name, value in (INPUTS | changes).items() if value is not None}
        with pytest.raises(Error, match=words):
            decoded(servables[0], protocol, serialized(protocol, inputs)).run(servables[0], "Predict")

    def test_damaged_requests_have_the_same_outcome(self, servables, protocol):
        rng = np.random.default_rng(0)
        whole = serialized(protocol, INPUTS | {"words": np.array([[b"", b"ab"], [b"c", b"d"]], object)})
        for place in range(len(whole)):
            for byte in (0, 1, 2, 3, 0x80, 0xFF, rng.integers(256)):
                data = whole[:place] + bytes([byte]) + whole[place + 1 :]
                assert outcome(servables[0], protocol, data) == outcome(servables[1], protocol, data), data


def test_too_few_strings_by_grpc_repeat_the_last(servables):
    shape = {"dim": [{"size": 2}, {"size": 2}]}
    words = proto.TensorProto(dtype=proto.DT_STRING, tensor_shape=shape, string_val=[b"first", b"rest" * 300])
    data = serialized("gRPC", INPUTS | {"words": words})
    assert outcome(servables[0], "gRPC", data)["joined"] == [
        b"first|" + b"rest" * 300,
        b"rest" * 300 + b"|" + b"rest" * 300,
    ]
