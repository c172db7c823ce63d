# On servers that the run starts, or on those at sampler.urls.
kind: vllm
