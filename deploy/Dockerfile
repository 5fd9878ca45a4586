# From the repository's root:
#   docker build -f deploy/Dockerfile -t kvcache .                      the daemon
#   docker build -f deploy/Dockerfile -t vllm-kvcache --target vllm .   vLLM with the connector
ARG RUST_IMAGE=docker.io/library/rust:1.95-slim-trixie
ARG BASE_IMAGE=docker.io/library/debian:trixie-slim
ARG ENGINE_IMAGE=docker.io/vllm/vllm-openai:v0.36.0

FROM ${RUST_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv
WORKDIR /src
COPY . .
ARG TARGETARCH
# Each architecture has its own target folder. Cargo goes by modification times, so without the
# touch it would reuse what it had compiled from another checkout.
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/src/target,id=kvcache-${TARGETARCH},sharing=locked \
    find . -path ./target -prune -o -exec touch {} + && sh scripts/dist.sh
RUN install -D dist/kvcache-*-linux /out/bin/kvcache \
    && python3 -m zipfile --extract dist/*.whl /out/python

FROM ${ENGINE_IMAGE} AS vllm
COPY --from=build /out/bin/kvcache /usr/local/bin/kvcache
COPY --from=build /out/python /opt/kvcache/python
# A .pth file is used instead of PYTHONPATH, which the image or its user may set.
RUN echo /opt/kvcache/python \
    > "$(python3 -c 'import site; print(site.getsitepackages()[0])')/kvcache.pth"

# Scratch will not do: GPU drivers need glibc, and the chart runs cp and chown.
FROM ${BASE_IMAGE} AS daemon
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /out/bin/kvcache /usr/local/bin/kvcache
# The connector, for an init container to copy beside a stock vLLM image.
COPY --from=build /out/python /opt/kvcache/python
# A new Docker volume takes its owner from the folder that it covers.
RUN install -d -o 65532 -g 65532 /run/kvcache /var/cache/kvcache
USER 65532:65532
ENV KVCACHE_SOCKET=/run/kvcache/kvcache.sock
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["kvcache", "status"]
ENTRYPOINT ["kvcache"]
CMD ["serve"]
