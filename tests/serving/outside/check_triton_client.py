"""python check_triton_client.py HTTP_PORT GRPC_PORT NAME ANSWERS: tritonclient, in its own environment."""

import asyncio
import os
import queue
import sys

import numpy as np
import tritonclient.grpc as by_grpc
import tritonclient.grpc.aio as by_grpc_aio
import tritonclient.http as by_http
import tritonclient.http.aio as by_http_aio
from answers import assert_same, read_calls
from tritonclient.utils import InferenceServerException, np_to_triton_dtype


def token():
    """New headers each time, since the HTTP client writes its own into them."""
    return {"authorization": f"Bearer {os.environ['UNFLOW_TOKEN']}"}


def inputs_of(module, call, **form):
    return [
        module.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, **form)
        for name, x in call.inputs.items()
    ]


def check(call, result, names=None):
    for name in names or call.outputs:
        assert_same(result.as_numpy(name), call.outputs[name], name)


def refusal(ask, *arguments, **options):
    try:
        ask(*arguments, **options)
    except InferenceServerException as error:
        return f"{error.status()} {error.message()}"
    raise AssertionError(f"{ask.__name__} was not refused")


def check_inference(module, client, name, call):
    inputs, last = inputs_of(module, call), max(call.outputs)
    check(call, client.infer(name, inputs, headers=token()))
    only = [module.InferRequestedOutput(last)]
    result = client.infer(
        name, inputs, "1", only, request_id="seven", priority=1, timeout=10**7, headers=token()
    )
    check(call, result, [last])
    response = result.get_response(**({"as_json": True} if module is by_grpc else {}))
    assert (response["id"], response["model_name"], response["model_version"]) == ("seven", name, "1")
    assert [output["name"] for output in response["outputs"]] == [last]
    for algorithm in ("gzip", "deflate"):
        ways = ["request_", "response_"] if module is by_http else [""]
        packing = {f"{way}compression_algorithm": algorithm for way in ways}
        check(call, client.infer(name, inputs, headers=token(), **packing))
    if module is by_http:
        as_json = [module.InferRequestedOutput(each, binary_data=False) for each in call.outputs]
        plain = inputs_of(module, call, binary_data=False)
        for mixed in (plain, plain[:1] + inputs[1:]):
            check(call, client.infer(name, mixed, outputs=as_json, headers=token()))
        check(call, client.async_infer(name, inputs, headers=token()).get_result())


def check_classification(module, client, name, call):
    key = next(key for key, y in call.outputs.items() if y.dtype.kind == "f")
    outputs = [module.InferRequestedOutput(key, class_count=1)]
    texts = client.infer(name, inputs_of(module, call), outputs=outputs, headers=token()).as_numpy(key)
    rows = call.outputs[key].reshape(len(call.outputs[key]), -1)
    assert texts.shape == (len(rows), 1)
    scores, indices = np.array([text.split(b":") for text in texts.ravel()], float).T
    np.testing.assert_allclose(
        [scores, rows[range(len(rows)), indices.astype(int)]], [rows.max(1)] * 2, 1e-4, 1e-5
    )


def check_descriptions(module, client, name, call):
    options = {"headers": token()} | ({"as_json": True} if module is by_grpc else {})
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready(name, headers=token()) and client.is_model_ready(name, "1", headers=token())
    assert not client.is_model_ready(name, "2", headers=token())
    assert not client.is_model_ready("absent", headers=token())
    assert "binary_tensor_data" in client.get_server_metadata(**options)["extensions"]
    metadata = client.get_model_metadata(name, **options)
    for side, arrays in (("inputs", call.inputs), ("outputs", call.outputs)):
        found = {each["name"]: (each["datatype"], len(each["shape"])) for each in metadata[side]}
        assert found == {key: (np_to_triton_dtype(x.dtype), x.ndim) for key, x in arrays.items()}, found
    config = client.get_model_config(name, **options)
    config = config.get("config", config)
    assert config["max_batch_size"] > 0 and {each["name"] for each in config["input"]} == call.inputs.keys()
    index = client.get_model_repository_index(**options)
    assert (index["models"] if module is by_grpc else index) == [
        {"name": name, "version": "1", "state": "READY"}
    ]
    [statistics] = client.get_inference_statistics(name, **options)["model_stats"]
    assert int(statistics["inference_stats"]["success"]["count"]) > 0
    client.load_model(name, headers=token())
    client.unregister_system_shared_memory(headers=token())
    client.unregister_cuda_shared_memory(headers=token())
    assert not client.get_system_shared_memory_status(**options)


def check_refusals(module, client, name, call):
    inputs = inputs_of(module, call)
    assert "Authorization" in refusal(client.infer, name, inputs)
    assert "Authorization" in refusal(client.get_model_metadata, name)
    assert "not found" in refusal(client.infer, "absent", inputs, headers=token())
    assert inputs[0].name() in refusal(client.infer, name, inputs[1:], headers=token())
    assert "shared memory" in refusal(client.register_system_shared_memory, "a", "/a", 8, headers=token())
    assert "unloads" in refusal(client.unload_model, name, headers=token())
    assert "traces" in refusal(client.get_trace_settings, headers=token())
    inputs[0].set_shared_memory("a", 8)
    assert "shared memory" in refusal(client.infer, name, inputs, headers=token())


def check_stream(client, name, calls):
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result), headers=token())
    for number, call in enumerate(calls * 8):
        client.async_stream_infer(name, inputs_of(by_grpc, call), request_id=str(number))
        client.async_stream_infer("absent", inputs_of(by_grpc, call))
    client.stop_stream()
    for number, call in enumerate(calls * 8):
        check(call, result := replies.get_nowait())
        assert result.get_response().id == str(number)
        assert "not found" in replies.get_nowait().message()


async def check_asyncio(module, address, name, call):
    async with module.InferenceServerClient(address) as client:
        assert await client.is_model_ready(name, headers=token())
        check(call, await client.infer(name, inputs_of(module, call), headers=token()))


def main(http_port, grpc_port, name, answers):
    calls = read_calls(answers)
    for module, aio, port in ((by_http, by_http_aio, http_port), (by_grpc, by_grpc_aio, grpc_port)):
        with module.InferenceServerClient(f"127.0.0.1:{port}") as client:
            for call in calls:
                check_inference(module, client, name, call)
            for each in (check_classification, check_descriptions, check_refusals):
                each(module, client, name, calls[0])
            if module is by_grpc:
                check_stream(client, name, calls)
        asyncio.run(check_asyncio(aio, f"127.0.0.1:{port}", name, calls[0]))
    print(f"tritonclient: {len(calls)} calls have TensorFlow's answers by HTTP, by gRPC and in a stream")


if __name__ == "__main__":
    main(*sys.argv[1:])
