"""The blocking client."""

import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, Self, Unpack

import grpc

from tokenway.client import resumption
from tokenway.client.answer import Answer
from tokenway.client.request import (
    GenerateOptions,
    Input,
    Message,
    build_request,
    build_tokenize_request,
)
from tokenway.errors import unavailable
from tokenway.transport import ClientTls, open_channel
from tokenway.v1 import fleet_pb2, fleet_pb2_grpc, inference_pb2_grpc
from tokenway.v1 import inference_pb2 as pb


class Stream:
    """An answer's deltas. Closing it, or leaving its `with` block, cancels the request."""

    def __init__(self, deltas: Generator[pb.Delta, None, None], answer: Answer) -> None:
        self._deltas = deltas
        self.answer = answer

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.Delta:
        return next(self._deltas)

    def close(self) -> None:
        self._deltas.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client:
    """Talks to the first of the `target` routers that answers. Failures raise `TokenwayError`.

    An answer whose router is lost resumes by itself, trying for up to `resume_timeout` seconds.
    """

    def __init__(
        self,
        target: str | Sequence[str] = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        tls: ClientTls | None = None,
        resume_timeout: float = 30.0,
    ) -> None:
        self._channels = [open_channel(each, tls) for each in resumption.target_list(target)]
        self._stubs = [inference_pb2_grpc.InferenceServiceStub(c) for c in self._channels]
        self._api_key = api_key
        self._resume_timeout = resume_timeout
        self._current = 0

    def stream(
        self,
        input: Input,
        *,
        timeout: float | None = None,
        traceparent: str | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Stream:
        """Stream an answer. The request is sent when iteration begins."""
        request = build_request(input, options)
        plan = resumption.Resumption(request, timeout, self._resume_timeout, len(self._stubs))
        metadata = resumption.call_metadata(self._api_key, traceparent)
        return Stream(self._deltas(plan, metadata), plan.answer)

    def generate(
        self,
        input: Input,
        *,
        timeout: float | None = None,
        traceparent: str | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Answer:
        """Wait for a whole answer."""
        with self.stream(input, timeout=timeout, traceparent=traceparent, **options) as stream:
            for _ in stream:
                pass
        return stream.answer

    def tokenize(self, input: str | Sequence[Message], *, model: str = "") -> list[int]:
        request = build_tokenize_request(input, model)
        return list(self._ask(lambda at: self._stubs[at].Tokenize, request).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        request = pb.DetokenizeRequest(model=model, token_ids=token_ids)
        return str(self._ask(lambda at: self._stubs[at].Detokenize, request).text)

    def list_models(self) -> list[pb.Model]:
        return list(self._ask(lambda at: self._stubs[at].ListModels, pb.ListModelsRequest()).models)

    def list_workers(self) -> list[fleet_pb2.Worker]:
        def method(at: int) -> Any:
            return fleet_pb2_grpc.FleetServiceStub(self._channels[at]).ListWorkers

        return list(self._ask(method, fleet_pb2.ListWorkersRequest()).workers)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _deltas(
        self, plan: resumption.Resumption, metadata: resumption.Metadata
    ) -> Generator[pb.Delta, None, None]:
        at = self._current
        while True:
            call = self._stubs[at].Generate(
                plan.next_request(), timeout=plan.time_left(), metadata=metadata
            )
            failure = unavailable(resumption.CUT_SHORT)
            try:
                for response in call:
                    if (delta := plan.receive(response)) is not None:
                        yield delta
            except grpc.RpcError as error:
                failure = resumption.from_rpc_error(error)
            finally:
                call.cancel()
            if plan.answer.finish_reason:
                return
            time.sleep(plan.pause_after(failure))
            at = self._current = (at + 1) % len(self._stubs)

    def _ask(self, method: Callable[[int], Any], request: object) -> Any:
        metadata = resumption.call_metadata(self._api_key)
        for at in resumption.rotation(self._current, len(self._stubs)):
            try:
                return method(at)(request, timeout=resumption.UNARY_TIMEOUT, metadata=metadata)
            except grpc.RpcError as error:
                failure = resumption.from_rpc_error(error)
            if failure.code is not grpc.StatusCode.UNAVAILABLE:
                break
        raise failure
