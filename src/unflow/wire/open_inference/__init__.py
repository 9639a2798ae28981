"""The inference requests and responses of the Open Inference Protocol, which KServe also calls V2.

tensors          the datatypes, and a request's inputs as arrays, whichever form brought them
strings          BYTES tensors in the raw form
outputs          which outputs a request wants, and in what form
json_messages    requests and responses by HTTP, with or without binary tensors
proto_messages   requests and responses by gRPC
"""
