"""The model server: PAI-EAS, and TensorFlow Serving's REST and gRPC, on one core.

A request goes down this list:

    front_ends             the event loop, with `connections` and `web` (HTTP) and `access` (token, TLS)
    eas, rest, grpc_api    one protocol each: its routes and its status codes
    core                   admits it, and runs it by `scheduler` and `batching`
    calls, examples        what it asks of a model; `proto_*` and `json_*` decode it and encode its reply
    census, packed_strings count a large request's values; pass its strings on where they lie
    catalog, servable      the loaded versions, and one of them

`server` starts all this. `lifecycle` gives each model a `watcher`, which loads versions from `storage`
into the catalog or, through the `supervisor`, into that of each `worker`.
"""
