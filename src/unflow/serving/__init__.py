"""The model server: TensorFlow Serving's protocols, the Open Inference Protocol, PAI-EAS's and SageMaker's.

Each part imports only those below it. `unflow.wire` decodes and encodes what the requests carry.

    server              starts the server, prints its addresses and stops it
    workers/            the supervisor and its worker processes, and which of them runs a version
    protocols/          the event loop, HTTP connections and access control; each protocol's routes
    core                admits a request, runs it and counts it, whichever protocol brought it
    observing/          the access log, traces and prediction logs, which threads of their own write
    versions/           the `lifecycle` gives each model a `watcher`, which loads versions from `storage`
                        into the `catalog`, where requests find them
    batching            joins requests into batches, as flags configure
    scheduler           each model's queue and threads
    joining             runs the requests that wait in a queue as one call, by default
    proto_calls, calls  a decoded request as a call of a model
    servable            one loaded version, with its `packed_signature` for requests with many strings
    shared_inputs       the inputs that a request may send once for all its rows
    settings            what the server was told, by its flags and its `config_files`
    device              takes a GPU, and sets batching up for it
    buckets             reads from S3, Google Cloud Storage and OSS
    ignored             says once that a flag, a field or a variable has no effect
    ports, process, logs, metrics
"""
