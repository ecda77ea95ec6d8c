# Targets: router, worker-cpu (the default), worker-cuda, worker-vllm, worker-sglang.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.32.0
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1

FROM python:3.12-slim AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM python:3.12-slim AS base
RUN useradd --uid 10001 --create-home tokenway && install -d -o tokenway /cache
ENV HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton
ENTRYPOINT ["tokenway"]

FROM base AS router
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir /wheel/*.whl
USER 10001
EXPOSE 50051 8000
CMD ["router", "--host", "0.0.0.0"]

FROM base AS worker-cuda
# Triton compiles a small launcher in C for each kernel.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# GKE mounts the driver's libraries here, and leaves it to the image to find them.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY constraints.txt /
# hadolint ignore=DL3013
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --constraint /constraints.txt "$(ls /wheel/*.whl)[worker]"
USER 10001
EXPOSE 50061

FROM ${VLLM_IMAGE} AS worker-vllm
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 -m pip install --no-cache-dir /wheel/*.whl && install -d -o 10001 /cache
ENV HOME=/cache HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache USER=tokenway
USER 10001
EXPOSE 50061
ENTRYPOINT ["tokenway"]

FROM ${SGLANG_IMAGE} AS worker-sglang
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 -m pip install --no-cache-dir /wheel/*.whl && install -d -o 10001 /cache
ENV HOME=/cache HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache USER=tokenway
USER 10001
EXPOSE 50061
ENTRYPOINT ["tokenway"]

FROM base AS worker-cpu
COPY constraints.txt /
# PyPI's torch brings gigabytes of CUDA libraries, so the CPU build comes first.
# hadolint ignore=DL3013
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --constraint /constraints.txt \
        --index-url https://download.pytorch.org/whl/cpu torch \
    && pip install --no-cache-dir "$(ls /wheel/*.whl)[worker]"
USER 10001
EXPOSE 50061
