"""Qwen3 0.6B. For Qwen2 or Qwen2.5, change only `model`."""

model = "Qwen/Qwen3-0.6B"
batch_size = 64

sft = {"data": "HuggingFaceH4/ultrachat_200k:train_sft", "eval_data": "HuggingFaceH4/ultrachat_200k:test_sft[:512]"}
dpo = reward_model = {"data": "trl-lib/ultrafeedback_binarized", "eval_data": "trl-lib/ultrafeedback_binarized:test"}
