"""python check_kserve_client.py HTTP_PORT GRPC_PORT NAME ANSWERS: kserve, in its own environment."""

import asyncio
import os
import sys

from answers import assert_same, read_calls
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.utils.numpy_codec import from_np_dtype

TOKEN = {"authorization": f"Bearer {os.environ['UNFLOW_TOKEN']}"}


def request_of(name, call, is_binary):
    inputs = [InferInput(key, list(x.shape), from_np_dtype(x.dtype)) for key, x in call.inputs.items()]
    for each, x in zip(inputs, call.inputs.values()):
        each.set_data_from_numpy(x, binary_data=is_binary)
    return InferRequest(name, inputs, request_id="seven", parameters={"binary_data_output": is_binary})


def check(name, call, response):
    assert (response.id, response.model_name) == ("seven", name)
    assert {output.name for output in response.outputs} == call.outputs.keys()
    for output in response.outputs:
        assert_same(output.as_numpy(), call.outputs[output.name], output.name)


async def main(http_port, grpc_port, name, answers):
    calls, url, metadata = read_calls(answers), f"http://127.0.0.1:{http_port}", list(TOKEN.items())
    async with (
        InferenceRESTClient(RESTConfig(protocol="v2")) as by_http,
        InferenceGRPCClient(f"127.0.0.1:{grpc_port}") as by_grpc,
    ):
        assert await by_http.is_server_live(url) is True and await by_http.is_server_ready(url) is True
        assert await by_grpc.is_server_live() and await by_grpc.is_server_ready()
        for model, is_there in ((name, True), ("absent", False)):
            assert await by_http.is_model_ready(url, model, TOKEN) is is_there
            assert await by_grpc.is_model_ready(model, headers=metadata) is is_there
        for call in calls:
            for is_binary in (False, True):
                check(
                    name, call, await by_http.infer(url, request_of(name, call, is_binary), name, dict(TOKEN))
                )
                check(name, call, await by_grpc.infer(request_of(name, call, is_binary), headers=metadata))
    print(f"kserve: {len(calls)} calls have TensorFlow's answers by HTTP and by gRPC, raw and typed")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
