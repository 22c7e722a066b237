"""Full fine-tuning of Llama 3.1 70B on 4 nodes of 8 GPUs of 80 GB. docs/scaling.md has the launch command."""

model = "meta-llama/Llama-3.1-70B-Instruct"
batch_size = 256
warmup_steps = 20
micro_batch_tokens = 4096
ac_mode = "full"
custom_sharded_layers = ["embed_tokens", "lm_head"]

sft = {"data": "HuggingFaceH4/ultrachat_200k:train_sft", "eval_data": "HuggingFaceH4/ultrachat_200k:test_sft[:512]"}
dpo = reward_model = {"data": "trl-lib/ultrafeedback_binarized", "eval_data": "trl-lib/ultrafeedback_binarized:test"}
