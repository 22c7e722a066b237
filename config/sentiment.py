"""Online DPO towards positive reviews, with a sentiment classifier as the reward. Needs transformers."""

from pathlib import Path

model = "HuggingFaceTB/SmolLM2-135M"
data = Path(__file__).parents[1] / "sample" / "reviews.jsonl"
eval_fraction = 1 / 3
chat_template = "none"
out_dir = "out/sentiment"

reward = "distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"
max_new_tokens = 32
top_k = 50
episodes = 768
lr = 1e-4
eval_every = 8
