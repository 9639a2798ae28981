import re

from serving.harness import floats, grpc_request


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
