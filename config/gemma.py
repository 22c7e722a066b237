"""Gemma 1, 2B, with LoRA."""

model = "google/gemma-1.1-2b-it"
lora_rank = 16
batch_size = 32

sft = {"data": "HuggingFaceH4/ultrachat_200k:train_sft", "eval_data": "HuggingFaceH4/ultrachat_200k:test_sft[:512]"}
dpo = reward_model = {"data": "trl-lib/ultrafeedback_binarized", "eval_data": "trl-lib/ultrafeedback_binarized:test"}
