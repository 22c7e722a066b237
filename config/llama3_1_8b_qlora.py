"""Llama 3.1 8B with LoRA on a 4-bit base, on one GPU of 12 GB. Needs bitsandbytes."""

model = "meta-llama/Llama-3.1-8B-Instruct"
lora_rank = 16
quantize = True
batch_size = 32
warmup_steps = 50

sft = {"data": "HuggingFaceH4/ultrachat_200k:train_sft", "eval_data": "HuggingFaceH4/ultrachat_200k:test_sft[:512]"}
dpo = reward_model = {"data": "trl-lib/ultrafeedback_binarized", "eval_data": "trl-lib/ultrafeedback_binarized:test"}
