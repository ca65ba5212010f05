# From the top of the repository: docker build -f deploy/agent.Dockerfile -t tailgauge-agent:0.1.0 agents
FROM python:3.11-slim
COPY . /src
RUN pip install --no-cache-dir /src && rm -r /src
ENTRYPOINT ["tailgauge-agent"]
