"""The model server: PAI-EAS, and TensorFlow Serving's REST and gRPC, on one core.

server       starts and stops everything below
lifecycle    decides which versions should be loaded, from `storage` and the config
catalog      holds the loaded versions (`servable`); `supervisor` keeps one in each `worker`
core         admits a request and runs it, by `scheduler` and `batching`
front_ends   `eas`, `rest` and `grpc_api`, which turn bytes into `calls` and back
"""
