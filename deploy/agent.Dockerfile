# From the top of the repository: docker build -f deploy/agent.Dockerfile -t tailgauge-agent:0.1.0 agents
FROM python:3.11-slim
COPY . /src
# An init container copies /opt/vllm-plugin into vLLM's pod.
RUN pip install --no-cache-dir /src \
    && pip install --no-cache-dir --no-deps --no-compile --target /opt/vllm-plugin /src \
    && rm -r /src
ENTRYPOINT ["tailgauge-agent"]
