"""Llama 3.2 1B, on one GPU."""

model = "meta-llama/Llama-3.2-1B-Instruct"
batch_size = 64
warmup_steps = 50

sft = {"data": "HuggingFaceH4/ultrachat_200k:train_sft", "eval_data": "HuggingFaceH4/ultrachat_200k:test_sft[:512]"}
dpo = reward_model = {"data": "trl-lib/ultrafeedback_binarized", "eval_data": "trl-lib/ultrafeedback_binarized:test"}
