"""A model's status and metadata, as gRPC and REST both give them."""

from unflow.proto import serving as pb
from unflow.serving import calls
from unflow.serving.catalog import Status
from unflow.serving.servable import Servable


def status(statuses: dict[int, Status]) -> pb.GetModelStatusResponse:
    response = pb.GetModelStatusResponse()
    for version, each in statuses.items():
        outcome = pb.StatusProto(error_code=pb.Code.Value(each.code), error_message=printable(each.message))
        response.model_version_status.add(version=version, state=each.state, status=outcome)
    return response


def signatures(servable: Servable) -> pb.SignatureDefMap:
    return pb.SignatureDefMap(signature_def=servable.model.signature_defs)


def metadata(servable: Servable) -> pb.GetModelMetadataResponse:
    response = pb.GetModelMetadataResponse()
    calls.describe(response.model_spec, servable)
    response.metadata["signature_def"].Pack(signatures(servable))
    return response


def printable(message: str, limit: int = 16 << 10) -> str:
    """An error's text may quote anything that a client sent."""
    encoded = message.encode(errors="replace")
    return (
        encoded.decode()
        if len(encoded) <= limit
        else f"{encoded[:limit].decode(errors='ignore')}...TRUNCATED"
    )
