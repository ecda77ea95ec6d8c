"""`python -m tokenway.probe HOST:PORT`: a readiness check for images without another gRPC tool."""

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tokenway.transport import open_channel


def is_serving(target: str, service: str = "readiness") -> bool:
    with open_channel(target) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=3)
        except grpc.RpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)


if __name__ == "__main__":
    sys.exit(0 if is_serving(*sys.argv[1:3]) else "not serving")
