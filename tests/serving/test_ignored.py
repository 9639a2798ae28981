"""No flag, config field or variable is dropped without a word."""

import argparse
import re
from pathlib import Path

import pytest
from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor as Field

import unflow
from unflow import proto
from unflow.cli import serve, tf_serving
from unflow.errors import Error
from unflow.proto import serving as pb
from unflow.serving import config_files, ignored, server

PEM = "-----BEGIN"
MODEL = 'model_config_list { config { name: "m" base_path: "/m" %s } }'
LOGGED = (
    'logging_config { log_collector_config { filename_prefix: "/p" } sampling_config { sampling_rate: 1 } }'
)


@pytest.fixture(autouse=True)
def said(monkeypatch):
    monkeypatch.setattr(ignored, "_said", said := set())
    return said


def outcome(said, read, *arguments):
    said.clear()
    try:
        return read(*arguments), set(said)
    except Error as error:
        return str(error), None


def leaves(descriptor, path=()):
    """The path to each field that holds a value, or a message without fields."""
    for field in descriptor.fields:
        inner = field.message_type
        if inner and inner.fields and not inner.GetOptions().map_entry and inner.name != "Any":
            yield from leaves(inner, (*path, field))
        else:
            yield (*path, field)


def change(message, path):
    """Give the field a value that it did not have, and that is not its usual default."""
    *parents, field = path
    for parent in parents:
        message = getattr(message, parent.name)
        message = (message[0] if message else message.add()) if hasattr(message, "add") else message
    old = getattr(message, field.name)
    values = {Field.CPPTYPE_STRING: f"/{PEM}2", Field.CPPTYPE_BOOL: not old, Field.CPPTYPE_DOUBLE: 0.5}
    if field.message_type:
        old.update(label=2) if field.message_type.GetOptions().map_entry else old.SetInParent()
    elif hasattr(old, "append"):
        old.append(values.get(field.cpp_type, 2))
    else:
        setattr(message, field.name, values.get(field.cpp_type, 2))


@pytest.mark.parametrize(
    ("read", "kind", "text"),
    [
        (config_files.read_models, pb.ModelServerConfig, MODEL % ""),
        (config_files.read_models, pb.ModelServerConfig, MODEL % LOGGED),
        (config_files.models_of, pb.ReloadConfigRequest, f"config {{ {MODEL % LOGGED} }}"),
        (config_files.read_batching, pb.BatchingParameters, ""),
        (config_files.read_batching, pb.BatchingParameters, "enable_large_batch_splitting { value: true }"),
        (config_files.read_metrics_path, pb.MonitoringConfig, ""),
        (config_files.read_metrics_path, pb.MonitoringConfig, "prometheus_config { enable: true }"),
        (config_files.read_tls, pb.SSLConfig, f'server_key: "{PEM}" server_cert: "{PEM}"'),
    ],
)
def test_each_field_changes_a_setting_or_is_refused_or_reported(said, tmp_path, read, kind, text):
    def read_message(message):
        (tmp_path / "config").write_text(text_format.MessageToString(message))
        return outcome(said, read, message if kind is pb.ReloadConfigRequest else str(tmp_path / "config"))

    plain = read_message(proto.parse_text(text, kind))
    assert plain[1] == set()
    for path in leaves(kind.DESCRIPTOR):
        change(message := proto.parse_text(text, kind), path)
        assert read_message(message) != plain, [field.name for field in path]


def test_a_field_is_named_once_with_its_model_and_an_unknown_one_by_its_number(said, caplog):
    text = MODEL % LOGGED.replace("sampling_rate: 1", "sampling_rate: 1 attributes: 1")
    data = pb.ReloadConfigRequest(config=proto.parse_text(text, pb.ModelServerConfig)).SerializeToString()
    for _ in range(2):
        config_files.models_of(pb.ReloadConfigRequest.FromString(data + b"\x78\x01"))
    path = "config.model_config_list.config['m'].logging_config"
    assert caplog.messages == [
        "ignoring <field 15> in a reload request",
        f"ignoring {path}.sampling_config.attributes in a reload request",
    ]


@pytest.mark.parametrize("rate", ["-0.1", "10", "nan"])
def test_a_sampling_rate_must_be_a_share(rate):
    request = proto.parse_text(f"config {{ {MODEL % LOGGED.replace('1', rate)} }}", pb.ReloadConfigRequest)
    with pytest.raises(Error, match="from 0 to 1"):
        config_files.models_of(request)


@pytest.mark.parametrize(
    ("command", "given"),
    [
        (serve, ["/m"]),
        (serve, ["--config=/c"]),
        (tf_serving, ["--model_base_path=/m"]),
        (tf_serving, ["--model_config_file=/c", "--rest_api_port=1", "--tensorflow_intra_op_parallelism=2"]),
    ],
)
def test_each_flag_changes_a_setting_or_is_refused_or_reported(said, monkeypatch, capsys, command, given):
    started, parser = [], argparse.ArgumentParser(exit_on_error=False)
    command.add_arguments(parser)
    monkeypatch.setattr(server, "serve", started.append)
    monkeypatch.setattr("unflow.serving.logs.configure", lambda: None)

    def start(*more):
        arguments, unknown = parser.parse_known_args([*given, *more])
        arguments.unknown = unknown
        started.clear()
        command.run(arguments)
        return started.copy(), capsys.readouterr().out

    plain = outcome(said, start)
    assert not [text for text in plain[1] if "--" in text]
    for action in parser._actions[1:]:
        for flag in action.option_strings[:1]:
            values = ["7", "false" if action.default else "true", "m=m", "0.5", *(action.choices or ())]
            for argument in [flag] if action.nargs == 0 else [f"{flag}={value}" for value in values]:
                try:
                    assert outcome(said, start, argument) != plain, argument
                    break
                except argparse.ArgumentError as error:
                    if "not allowed with" in str(error):
                        break
            else:
                pytest.fail(f"this test knows no value that {flag} takes")


def test_variables_are_named_without_their_values(monkeypatch, caplog):
    links = {"TF_SERVING_SERVICE_HOST": "x", "UNFLOW_PORT": "tcp://x", "UNFLOW_PORT_8500_TCP_PORT": "8500"}
    variables = {"UNFLOW_TOKN": "secret", "TF_NUM_INTRAOP_THREADS": "2", "S3_VERIFY_SSL": "0"}
    monkeypatch.setattr(
        "os.environ", links | variables | {"UNFLOW_HOST": "::", "S3_ENDPOINT": "x", "HOME": "/"}
    )
    ignored.note_environment()
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "ignoring UNFLOW_TOKN",
        "ignoring S3_VERIFY_SSL, TF_NUM_INTRAOP_THREADS",
    ]


def test_each_variable_that_unflow_reads_is_known_to_be_its_own():
    sources = [file.read_text() for file in Path(unflow.__file__).parent.rglob("*.py")]
    assert {name for text in sources for name in re.findall(r"UNFLOW_[A-Z_]+", text)} <= ignored.VARIABLES
