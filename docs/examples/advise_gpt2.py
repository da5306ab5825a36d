"""Where distilgpt2's bf16 error comes from, and which modules to keep in fp32. Needs `transformers`."""

import transformers

import precaudit

NAME = "distilbert/distilgpt2"
TEXT = (
    "Two runs of the same program gave different numbers, and nobody on the team could say whether the "
    "cause was rounding or a bug. They spent three days on it before they thought of running it in double."
)

if __name__ == "__main__":
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    batch = {"input_ids": ids, "use_cache": False}
    print(precaudit.advise(model, batch, mode="bf16", max_rel=1e-3), end="\n\n")
    print(precaudit.budget(model, batch, mode="bf16", resolution=0.25))
