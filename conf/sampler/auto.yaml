# vLLM for a pretrained model where vLLM and a GPU are present; otherwise local.
kind: auto
