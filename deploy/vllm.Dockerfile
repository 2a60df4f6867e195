# vLLM with pulsenet's plug-in, which patches weights in place. In the repository's root:
#
#     docker build -f deploy/vllm.Dockerfile -t pulsenet-vllm .

FROM vllm/vllm-openai:v0.35.0
COPY pyproject.toml README.md LICENSE /src/
COPY pulsenet /src/pulsenet
COPY daemon /src/daemon
COPY cli /src/cli
RUN uv pip install --system --no-cache --no-deps /src \
    && uv pip install --system --no-cache blake3 msgpack msgspec numpy PyNaCl xxhash
