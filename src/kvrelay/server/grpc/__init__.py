"""`trtllm.TrtllmService` over gRPC. Its modules need the optional extra `grpc`."""
