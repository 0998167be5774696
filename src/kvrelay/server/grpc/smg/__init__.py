"""TensorRT-LLM's `trtllm.TrtllmService`, which the gateway smg speaks."""
