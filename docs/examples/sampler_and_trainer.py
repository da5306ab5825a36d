"""Why do a sampler and a trainer disagree on log-probs? Here the trainer first forgets the temperature."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import precaudit

NAME, TEMPERATURE, NEW_TOKENS = "distilbert/distilgpt2", 0.7, 6

model = AutoModelForCausalLM.from_pretrained(NAME).eval()
prompt = AutoTokenizer.from_pretrained(NAME)("The two runs differ because", return_tensors="pt")

torch.manual_seed(0)
with precaudit.trace(model, quiet=True) as sampler:
    sampled = model.generate(
        **prompt,
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=0,
        max_new_tokens=NEW_TOKENS,
        return_dict_in_generate=True,
        output_scores=True,
    )
    log_probs = model.compute_transition_scores(sampled.sequences, sampled.scores, normalize_logits=True)
    precaudit.watch("log-probs", log_probs)

start = prompt.input_ids.shape[1]
for temperature in (1.0, TEMPERATURE):
    with precaudit.trace(model, quiet=True) as trainer, torch.no_grad():
        logits = model(sampled.sequences).logits[:, start - 1 : -1] / temperature
        log_probs = logits.log_softmax(-1).gather(-1, sampled.sequences[:, start:, None])
        precaudit.watch("log-probs", log_probs[..., 0])
    print(f"\nThe trainer at temperature {temperature}:\n")
    print(precaudit.compare(sampler, trainer))
