"""The Open Inference Protocol (KServe's V2), with the extensions that Triton's clients use.

http_routes    the routes under /v2
grpc_methods   the methods of GRPCInferenceService
streams        that service's one streaming method
calls          an inference request as a call of a model
descriptions   what the server says of itself and its models, by either transport
"""
