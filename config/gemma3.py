"""Gemma 3 1B. In the larger, multimodal sizes, only the language model is trained."""

model = "google/gemma-3-1b-it"
batch_size = 32

sft = {"data": "HuggingFaceH4/ultrachat_200k:train_sft", "eval_data": "HuggingFaceH4/ultrachat_200k:test_sft[:512]"}
dpo = reward_model = {"data": "trl-lib/ultrafeedback_binarized", "eval_data": "trl-lib/ultrafeedback_binarized:test"}
