"""Qwen3.5 0.8B. For another dense model of the family, change only `model`."""

model = "Qwen/Qwen3.5-0.8B"
batch_size = 64
chat_template_kwargs = {"enable_thinking": False}  # these data sets have no reasoning

sft = {"data": "HuggingFaceH4/ultrachat_200k:train_sft", "eval_data": "HuggingFaceH4/ultrachat_200k:test_sft[:512]"}
dpo = reward_model = {"data": "trl-lib/ultrafeedback_binarized", "eval_data": "trl-lib/ultrafeedback_binarized:test"}
