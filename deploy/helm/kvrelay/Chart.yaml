apiVersion: v2
name: kvrelay
description: LLM servers that share one KV cache, behind a router
type: application
version: 0.1.0
kubeVersion: ">=1.30.0-0"
