import asyncio
import re
from collections import Counter
from time import monotonic

from serving import models
from serving.harness import floats, grpc_request

from unflow.serving import metrics
from unflow.serving.calls import Call
from unflow.serving.core import Core
from unflow.serving.servable import Source
from unflow.serving.server import LocalControl
from unflow.serving.settings import Settings
from unflow.serving.versions.catalog import Catalog, Status


def test_requests_are_counted_under_tensorflow_servings_names(server):
    series = [
        'serving:request_count{model_name="plus",status="OK"}',
        'serving:request_count{model_name="plus",status="INVALID_ARGUMENT"}',
        'serving:request_latency_count{model_name="plus",API="predict",entrypoint="REST"}',
        'serving:request_latency_bucket{model_name="plus",API="Predict",entrypoint="GRPC",le="+Inf"}',
        'serving:request_latency_count{model_name="plus",API="Predict",entrypoint="EAS"}',
        'serving:runtime_latency_count{model_name="plus",API="Predict",runtime="TF1"}',
        "core:graph_runs{}",
    ]
    before = [server.metric(each) for each in series]
    server.offset("plus")
    server.states("plus")
    server.rest("plus:predict", "no JSON")
    server.grpc("Predict", grpc_request("plus", {"x": floats(1)}))
    server.eas("plus", {"x": floats(1)})
    assert [server.metric(each) - count for each, count in zip(series, before)] == [4, 1, 1, 1, 1, 3, 3]


def test_the_page_is_prometheus_text_and_clients_cannot_add_series(server):
    server.offset("plus")
    server.offset("made%22up")
    text = server.http("/monitoring/prometheus/metrics").data.decode()
    sample = r'[:\w]+\{(\w+="[^"]*",?)*\} \d+'
    assert all(
        re.fullmatch(rf"# TYPE [:\w]+ (counter|histogram)|{sample}", line) for line in text.splitlines()
    )
    assert "made" not in text
    buckets = re.findall(r'request_latency_bucket\{model_name="plus",API="predict".*le="(.*)"\} (\d+)', text)
    assert [bound for bound, _ in buckets[:3]] == ["10", "18", "32.4"] and len(buckets) == 34
    assert [int(count) for _, count in buckets] == sorted(int(count) for _, count in buckets)
    assert re.search(
        r':tensorflow:cc:saved_model:load_attempt_count\{model_path=".*plus/2",status="success"\} 1', text
    )


def test_examples_are_counted_once_a_request(server):
    series = [
        'serving:request_example_count_total{model="toolbox"}',
        'serving:request_example_counts_count{model="toolbox"}',
        'serving:request_example_counts_bucket{model="toolbox",le="4"}',
        'serving:request_example_counts_bucket{model="toolbox",le="16384"}',
    ]
    before = [server.metric(each) for each in series]
    server.rest("toolbox:regress", {"signature_name": "regress", "examples": [{"x": 1.0}] * 3})
    server.offset("toolbox")
    tasks = [
        {
            "model_spec": {"name": "toolbox", "signature_name": verb},
            "method_name": f"tensorflow/serving/{verb}",
        }
        for verb in ("classify", "regress")
    ]
    examples = [{"features": {"feature": {"x": {"float_list": {"value": [4]}}}}}] * 5
    server.grpc("MultiInference", {"tasks": tasks, "input": {"example_list": {"examples": examples}}})
    assert [server.metric(each) - count for each, count in zip(series, before)] == [8, 2, 1, 2]


def test_queuing_latency_has_tensorflow_servings_buckets():
    page = metrics.render({(metrics.queuing_latency.name, ("pool",)): [0] * 54})
    bounds = re.findall(
        r'^:tensorflow:serving:batching_session:queuing_latency_bucket.*le="(.*)"', page, re.M
    )
    assert bounds[:3] == ["100", "120", "144"] and bounds[51:] == ["1.09205e+06", "+Inf"]


def test_a_canary_has_its_own_counts(server):
    def counts():
        text = server.http("/monitoring/prometheus/metrics").data.decode()
        found = re.findall(
            r'^unflow_version_(\w+(?:total|count))\{model_name="plus",(.*)\} (\d+)$', text, re.M
        )
        return Counter({f"{name} {labels}": int(count) for name, labels, count in found})

    before = counts()
    server.offset("plus/labels/stable")
    server.offset("plus/versions/99")
    server.eas("plus", {"x": floats(1)})
    server.grpc("Predict", grpc_request("plus", {"unknown": floats(1)}))
    assert counts() - before == {
        'requests_total version="1",status="OK"': 1,
        'requests_total version="2",status="OK"': 1,
        'requests_total version="2",status="INVALID_ARGUMENT"': 1,
        'latency_microseconds_count version="1"': 1,
        'latency_microseconds_count version="2"': 1,
    }


def test_series_do_not_pile_up_as_versions_come_and_go():
    catalog, path = Catalog(Settings()), str(models.plus(1))
    servable = catalog.open(Source("rolling", 1, path, path, 0), 1)

    async def roll():
        core, statuses = Core(catalog, LocalControl(None)), {1: Status("AVAILABLE")}
        for version in range(1, 21):
            catalog.announce({"rolling": statuses | {version: Status("AVAILABLE")}}, True)
            servable.version = version
            await core.infer(
                servable,
                "Predict",
                lambda: Call("serving_default", {"x": floats(1)}, None, len),
                monotonic() + 90,
            )
            statuses.setdefault(version, Status("END"))
        return core.metrics_page()

    shown = re.findall(r'requests_total\{model_name="rolling",version="(\d+)"', asyncio.run(roll()))
    assert shown == ["1", "17", "18", "19", "20"]
    assert sum(name == "rolling" for name, _ in metrics.version_latency.series) == 5
