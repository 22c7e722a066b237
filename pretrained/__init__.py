"""Pretrained models on disk: configs, tokenizers, weights and adapters, read and written."""
