"""SageMaker's routes, model folder and variables, as its TensorFlow Serving container has them."""

import json
import os

import numpy as np
import pytest
from serving import harness, models

from unflow import cli, example, proto
from unflow.cli import options
from unflow.errors import InputError
from unflow.signatures import Signature, TensorSpec
from unflow.wire import invocations

JSON, LINES, CSV = "application/json", "application/jsonlines", "text/csv"


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("model"), harness.free_port()
    for version in (1, 2):
        models.install(models.plus(version), folder / "plus" / str(version))
    models.install(example.PATH, folder / "export" / "Servo" / "1700000000")
    env = {
        "SAGEMAKER_BIND_TO_PORT": port,
        "SAGEMAKER_TFS_DEFAULT_MODEL_NAME": "plus",
        "SAGEMAKER_NGINX_LOGLEVEL": "a",
    }
    with harness.Server("serve", "--sagemaker", folder, "--grpc-port=0", env=env) as running:
        assert running.port == port
        yield running
        assert "unexpected" not in running.log


def invoke(server, body, kind=JSON, attributes=""):
    headers = {"Content-Type": kind, "X-Amzn-SageMaker-Custom-Attributes": attributes}
    response = server.http("/invocations", body.encode(), headers)
    return response.status, json.loads(response.data)


def test_ping_answers_and_an_unused_variable_is_reported(endpoint):
    assert endpoint.http("/ping").status == endpoint.http("/ping", b"").status == 200
    assert "ignoring SAGEMAKER_NGINX_LOGLEVEL" in endpoint.log


def test_a_ranker_gives_tensorflows_answers_for_each_form_of_json(endpoint):
    rows = [dict(zip(example.REQUEST, row)) for row in zip(*example.REQUEST.values())]
    for body, kind in [
        (json.dumps({"instances": rows}), JSON),
        (json.dumps({"inputs": example.REQUEST}), f"{JSON}; charset=utf-8"),
        (json.dumps(rows), JSON),
        ("\r\n".join(map(json.dumps, rows)) + "\r\n", LINES),
        ("".join(json.dumps(row, indent=1) for row in rows), "application/jsons"),
    ]:
        status, reply = invoke(endpoint, body, kind, "tfs-model-name=Servo")
        assert status == 200, reply
        [scores] = reply.values()
        np.testing.assert_allclose(scores, models.example_answer(), rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "kind", "predictions"),
    [
        ("2", JSON, [3]),
        ("[2, 4]", JSON, [[3, 4]]),
        ("[[2], [4]]", JSON, [[3], [4]]),
        ('{"x": 2}', JSON, [3]),
        ("[2]\n[4]", LINES, [[3], [4]]),
        ("2\n4\n", CSV, [3, 4]),
        ('\ufeff2, 4\r\n\r\n"6",8e0', CSV, [[3, 4], [5, 6]]),
    ],
)
def test_bare_values_lines_and_csv_are_instances(endpoint, body, kind, predictions):
    assert invoke(endpoint, body, kind) == (200, {"predictions": predictions})


def test_attributes_choose_the_model_the_version_and_the_method(endpoint, server):
    assert invoke(endpoint, "2", JSON, "trace=1, tfs-model-version=1") == (200, {"predictions": [2]})
    body = '{"signature_name": "regress", "examples": [{"x": 6.0}]}'
    assert invoke(server, body, JSON, "tfs-model-name=toolbox,tfs-method=regress") == (200, {"results": [5]})
    status, reply = invoke(server, "2")
    assert status == 400 and "tfs-model-name=NAME" in reply["error"]


def test_a_reply_is_one_line_of_the_accepted_type(endpoint):
    response = endpoint.http("/invocations", "2\n4", {"Content-Type": CSV, "Accept": LINES})
    assert response.headers["Content-Type"] == LINES and b"\n" not in response.data


@pytest.mark.parametrize(
    ("body", "kind", "attributes", "status", "words"),
    [
        ("2", "image/png", "", 415, "Unsupported Media Type: image/png"),
        ("", JSON, "", 400, "empty"),
        ("[2]\n[4", LINES, "", 400, "neither JSON nor JSON Lines"),
        ("x\n2", CSV, "", 400, "row 1, column 1 of the CSV is not float32: 'x'; the CSV must have no header"),
        ("1,2\n3,\n5,6", CSV, "", 400, "row 2, column 2"),
        ("1,2\n3", CSV, "", 400, "row 2 of the CSV has 1 columns"),
        ('1\n"2', CSV, "", 400, "quotation mark"),
        ("1", CSV, "tfs-model-name=Servo", 400, "one input"),
        ("2", JSON, "tfs-model-name=absent", 404, "absent"),
        ("2", JSON, "tfs-model-version=3", 404, "3"),
        ("2", JSON, "tfs-model-version=new", 400, "must be a number"),
        ("2", JSON, "tfs-method=explain", 400, "predict, classify, regress"),
    ],
)
def test_an_error_names_its_cause(endpoint, body, kind, attributes, status, words):
    got, reply = invoke(endpoint, body, kind, attributes)
    assert got == status and words in reply["error"]


def test_csv_keeps_strings_as_they_are_and_refuses_numbers_that_do_not_fit():
    def read(body, datatype):
        return invocations.read_csv(body, Signature("", {"x": TensorSpec("x", datatype, None)}, {}))[
            "x"
        ].tolist()

    assert read(b' 007,"a,""b"""\n\xff, \n', proto.DT_STRING) == [[b" 007", b'a,"b"'], [b"\xff", b" "]]
    assert read(b"9007199254740993", proto.DT_INT64) == [2**53 + 1]
    for body in (b"256", b"-1", b"1.5"):
        with pytest.raises(InputError, match="is not uint8"):
            read(body, proto.DT_UINT8)


@pytest.fixture
def settings_for(tmp_path, monkeypatch, capsys):
    """The settings that the command would serve a folder of these files with, or else its error."""
    found = []
    monkeypatch.setattr(options, "serve", lambda arguments, settings_of: found.append(settings_of(arguments)))
    for name in [name for name in os.environ if name.startswith("SAGEMAKER_")]:
        monkeypatch.delenv(name)

    def settings(files, *flags, **variables):
        for file in files:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).touch()
        for name, value in variables.items():
            monkeypatch.setenv(f"SAGEMAKER_{name}", value)
        status = cli.main(["serve", "--sagemaker", str(tmp_path), *flags])
        return capsys.readouterr().err if status else found.pop()

    return settings


@pytest.mark.parametrize(
    ("file", "path"), [("saved_model.pb", ""), ("m/saved_model.pb", "m"), ("m.keras", "m.keras")]
)
def test_a_lone_model_is_served_on_port_8080(settings_for, tmp_path, file, path):
    settings = settings_for([file])
    assert [(each.name, each.base_path) for each in settings.models] == [("model", str(tmp_path / path))]
    assert (settings.http_port, settings.http_timeout, settings.default_model) == (8080, 60, "model")


def test_variables_set_what_no_flag_does(settings_for):
    variables = {
        "BIND_TO_PORT": "9",
        "TFS_INSTANCE_COUNT": "3",
        "TFS_ENABLE_BATCHING": "True",
        "TFS_MAX_BATCH_SIZE": "5",
    }
    settings = settings_for(["1/saved_model.pb"], "--http-port=7", **variables)
    assert (settings.http_port, settings.workers, settings.batching.max_rows) == (7, 3, 5)


@pytest.mark.parametrize(
    ("files", "variables", "words"),
    [
        ([], {}, "must hold one model"),
        (["1/saved_model.pb", "code/inference.py"], {}, "does not run"),
        (["a/m/1/saved_model.pb", "b/m/1/saved_model.pb"], {}, "rename one"),
        (["m/1/saved_model.pb"], {"TFS_DEFAULT_MODEL_NAME": "other"}, "has the models ['m']"),
        (["m/1/saved_model.pb"], {"MULTI_MODEL": "true"}, "multi-model"),
        (["m/1/saved_model.pb"], {"BIND_TO_PORT": "http"}, "SAGEMAKER_BIND_TO_PORT: 'http' is not a port"),
    ],
)
def test_what_would_not_serve_as_the_container_does_is_refused(settings_for, files, variables, words):
    assert words in settings_for(files, **variables)
