"""Phi-3.5 mini with LoRA."""

model = "microsoft/Phi-3.5-mini-instruct"
lora_rank = 16
batch_size = 32

sft = {"data": "HuggingFaceH4/ultrachat_200k:train_sft", "eval_data": "HuggingFaceH4/ultrachat_200k:test_sft[:512]"}
dpo = reward_model = {"data": "trl-lib/ultrafeedback_binarized", "eval_data": "trl-lib/ultrafeedback_binarized:test"}
