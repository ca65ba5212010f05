"""Turns bytes into requests and samples, for files and for the running collector alike.

Start with `files`, which recognizes a file's format and hands it to a reader.

- `otlp` reads spans, `trace_exports` unwraps those of Tempo and Jaeger, and `sample_batches` reads the
  agent's samples.
- `prometheus` turns the series that a Prometheus has stored into samples.
- `benchmarks` reads the results of benchmark tools, and `request_tables` tables of requests in CSV or JSON.
- `nvidia_smi` reads logs of GPU counters, and `bundles` evidence bundles.
- `run_registry` keeps runs apart and recognizes copies, and `other_formats` names what is not read.
"""
