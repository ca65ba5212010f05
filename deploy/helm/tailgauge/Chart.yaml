apiVersion: v2
name: tailgauge
description: "Tail latency of LLM inference: when it strayed, and whose fault that was"
type: application
version: 0.1.0
appVersion: 0.1.0
