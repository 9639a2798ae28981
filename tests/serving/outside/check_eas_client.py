"""python check_eas_client.py PORT NAME ANSWERS: Alibaba's eas-prediction, in an environment of its own."""

import json
import math
import os
import sys

from eas_prediction import PredictClient, PredictException, TFRequest


def client(port, name, token):
    made = PredictClient(f"http://127.0.0.1:{port}", name)
    made.set_token(token)
    made.set_timeout(60_000)
    made.init()
    return made


def request_of(call):
    request = TFRequest(call["signature"])
    for name, tensor in call["inputs"].items():
        values = [each.encode("latin-1") if isinstance(each, str) else each for each in tensor["values"]]
        request.add_feed(name, tensor["shape"], tensor["dtype"], values)
    for name in call["outputs"]:
        request.add_fetch(name)
    return request


def same(got, wanted):
    if not isinstance(wanted, str):
        return math.isclose(got, wanted, rel_tol=1e-4, abs_tol=1e-5)
    if got == wanted.encode("latin-1"):
        return True
    # An embedding that the model has printed, to six decimals, with commas between.
    numbers = [[float(each) for each in text.split(",")] for text in (got.decode(), wanted)]
    return len(numbers[0]) == len(numbers[1]) and all(map(same, *numbers))


def main(port, name, answers):
    with open(answers) as stream:
        calls = json.load(stream)
    assert calls
    trusted = client(port, name, os.environ["UNFLOW_TOKEN"])
    for call in calls:
        response = trusted.predict(request_of(call))
        for key, tensor in call["outputs"].items():
            values = response.get_values(key)
            assert response.get_tensor_shape(key) == tensor["shape"], key
            assert len(values) == len(tensor["values"]) and all(map(same, values, tensor["values"])), key
    try:
        client(port, name, "wrong").predict(request_of(calls[0]))
    except PredictException as error:
        assert error.code == 401, error
    else:
        raise AssertionError("a wrong token was accepted")
    print(f"eas-prediction: {len(calls)} calls have TensorFlow's answers, and a wrong token gets 401")


if __name__ == "__main__":
    main(*sys.argv[1:])
