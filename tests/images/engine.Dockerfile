# Stands in for a stock vLLM image. The context is the folder of packages that `make setup` filled.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 libnuma1 python3
ARG PYTHON_VERSION
COPY . /usr/local/lib/python${PYTHON_VERSION}/dist-packages
# The first run also caches bytecode, without which each start takes twice as long.
RUN printf '#!/usr/bin/python3\nfrom vllm.entrypoints.cli.main import main\nif __name__ == "__main__":\n    main()\n' \
        > /usr/local/bin/vllm \
    && chmod +x /usr/local/bin/vllm \
    && vllm serve --help > /dev/null
ENTRYPOINT ["vllm", "serve"]
