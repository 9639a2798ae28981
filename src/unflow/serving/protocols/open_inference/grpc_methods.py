"""The Open Inference Protocol by gRPC."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from unflow.errors import Error
from unflow.proto import open_inference as pb
from unflow.serving.calls import Call
from unflow.serving.core import Core
from unflow.serving.protocols.open_inference import calls, descriptions
from unflow.serving.servable import Servable
from unflow.wire.open_inference import proto_messages
from unflow.wire.open_inference.tensors import no_shared_memory

SERVICE = pb.GRPCInferenceService
VIEWS = {"ModelInfer": pb.ModelInferView}
PROBES = ("ServerLive", "ServerReady")
"""Like /healthz and /readyz, these methods need no token."""


def _decode(servable: Servable, request: pb.ModelInferView) -> Call[bytes]:
    return calls.infer(servable, proto_messages.read(request), proto_messages.write)


def _refusing(error: Callable[[], Error]) -> Any:
    async def refuse(*_: Any) -> NoReturn:
        raise error()

    return refuse


class Methods:
    """The unary methods. Each takes a request and its deadline, and returns the serialized reply."""

    def __init__(self, core: Core) -> None:
        self._core, self._catalog = core, core.catalog

    async def ModelInfer(self, request: pb.ModelInferView, expiry: float) -> bytes:
        servable = self._catalog.find(request.model_name, descriptions.choice_of(request.model_version))
        return await self._core.infer(servable, "Predict", partial(_decode, servable, request), expiry)

    async def ServerLive(self, *_: Any) -> bytes:
        return pb.ServerLiveResponse(live=True).SerializeToString()

    async def ServerReady(self, *_: Any) -> bytes:
        return pb.ServerReadyResponse(ready=descriptions.is_ready(self._core)).SerializeToString()

    async def ModelReady(self, request: pb.ModelReadyRequest, _: float) -> bytes:
        ready = descriptions.is_model_ready(self._core, request.name, request.version)
        return pb.ModelReadyResponse(ready=ready).SerializeToString()

    async def ServerMetadata(self, *_: Any) -> bytes:
        return pb.ServerMetadataResponse(**descriptions.server()).SerializeToString()

    async def ModelMetadata(self, request: pb.ModelMetadataRequest, _: float) -> bytes:
        fields = descriptions.metadata(self._catalog, request.name, request.version)
        return pb.ModelMetadataResponse(**fields).SerializeToString()

    async def ModelConfig(self, request: pb.ModelConfigRequest, _: float) -> bytes:
        fields = descriptions.config(self._catalog, request.name, request.version)
        return pb.ModelConfigResponse(config=fields).SerializeToString()

    async def ModelStatistics(self, request: pb.ModelStatisticsRequest, _: float) -> bytes:
        fields = await descriptions.statistics(self._core, request.name, request.version)
        return pb.ModelStatisticsResponse(**fields).SerializeToString()

    async def RepositoryIndex(self, request: pb.RepositoryIndexRequest, _: float) -> bytes:
        return pb.RepositoryIndexResponse(
            models=descriptions.index(self._catalog, request.ready)
        ).SerializeToString()

    async def RepositoryModelLoad(self, request: pb.RepositoryModelLoadRequest, _: float) -> bytes:
        descriptions.check_load(self._catalog, request.model_name, bool(request.parameters))
        return b""

    async def _no_regions(self, *_: Any) -> bytes:
        """Many clients begin by unregistering all regions, whether or not they then use any."""
        return b""

    SystemSharedMemoryStatus = SystemSharedMemoryUnregister = _no_regions
    CudaSharedMemoryStatus = CudaSharedMemoryUnregister = _no_regions
    SystemSharedMemoryRegister = CudaSharedMemoryRegister = _refusing(no_shared_memory)
    RepositoryModelUnload = _refusing(descriptions.no_model_control)
    TraceSetting = LogSettings = _refusing(descriptions.no_settings)
