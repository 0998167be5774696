# One image for servers, the router and the master. PyTorch's wheels bring CUDA's libraries, so a node needs only a driver.
FROM python:3.12-slim-bookworm

# Mooncake links the libraries. The CPU's kernels and Triton need a compiler when a server starts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libcurl4 libibverbs1 libnuma1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /usr/src/kvrelay/
COPY src /usr/src/kvrelay/src
RUN pip install --no-cache-dir --constraint /usr/src/kvrelay/constraints.txt '/usr/src/kvrelay[events,grpc,tracing]'

RUN useradd --uid 10001 --user-group --create-home kvrelay
USER 10001:10001
WORKDIR /home/kvrelay

EXPOSE 8000
ENTRYPOINT ["kvrelay"]
CMD ["--help"]
