"""Full fine-tuning of Llama 3.1 8B on 4 GPUs of 48 GB or more."""

model = "meta-llama/Llama-3.1-8B-Instruct"
batch_size = 128
warmup_steps = 50

sft = {"data": "HuggingFaceH4/ultrachat_200k:train_sft", "eval_data": "HuggingFaceH4/ultrachat_200k:test_sft[:512]"}
dpo = reward_model = {"data": "trl-lib/ultrafeedback_binarized", "eval_data": "trl-lib/ultrafeedback_binarized:test"}
