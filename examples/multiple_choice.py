"""Asks two small language models the same multiple-choice questions, and gives a paired verdict.

A language model wrote the questions and their answers, so they are model-labelled. Each fact is
asked in three ways, which are not independent, so a fact is one cluster. It needs the `hf` extra.
"""

import numpy as np
import torch
import transformers

import metrix

MODELS = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
# For each subject, the ways to ask, and the facts as pairs.
SUBJECTS = {
    "capitals": (
        [
            "The capital of {} is",
            "The government of {} sits in",
            "Q: Which city is the capital of {}? A:",
        ],
        "France:Paris Japan:Tokyo Kenya:Nairobi Peru:Lima Egypt:Cairo Norway:Oslo Cuba:Havana "
        "Poland:Warsaw Iran:Tehran Portugal:Lisbon Hungary:Budapest Ghana:Accra",
    ),
    "elements": (
        [
            "The symbol {} stands for",
            "In chemistry, {} means",
            "Q: Which element has the symbol {}? A:",
        ],
        "Fe:iron Au:gold Ag:silver Pb:lead Na:sodium K:potassium Cu:copper Sn:tin Hg:mercury "
        "W:tungsten Ne:neon Zn:zinc",
    ),
    "opposites": (
        ["The opposite of {} is", "It was not {}, but", "Q: What is the antonym of {}? A:"],
        "hot:cold tall:short early:late wet:dry heavy:light rich:poor loud:quiet full:empty "
        "fast:slow strong:weak clean:dirty wide:narrow",
    ),
}


def questions():
    """Each one's subject, fact, prompt and four choices, and the place of the right one."""
    rng = np.random.default_rng(0)
    for subject, (prompts, facts) in SUBJECTS.items():
        answers = dict(pair.split(":") for pair in facts.split())
        for thing, answer in answers.items():
            for prompt in prompts:
                others = [each for each in answers.values() if each != answer]
                choices = rng.choice(others, 3, replace=False).tolist()
                choices.insert(place := int(rng.integers(4)), answer)
                yield subject, thing, prompt.format(thing), choices, place


@torch.inference_mode()
def log_likelihoods(name, prompts, choices):
    """That of each choice after its prompt, shaped (questions, choices)."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token, found = tokenizer.eos_token, []
    for prompt, own in zip(prompts, choices, strict=True):
        batch = tokenizer([f"{prompt} {each}" for each in own], padding=True, return_tensors="pt")
        start = len(tokenizer(prompt).input_ids)
        logs = model(**batch).logits[:, start - 1 : -1].log_softmax(-1)
        of_answer = logs.gather(-1, batch.input_ids[:, start:, None])[..., 0]
        found.append((of_answer * batch.attention_mask[:, start:]).sum(-1).tolist())
    return np.array(found)


if __name__ == "__main__":
    subjects, facts, prompts, choices, labels = zip(*questions(), strict=True)
    old, new = (log_likelihoods(name, prompts, choices) for name in MODELS)
    report = metrix.compare_predictions(labels, old, new, group=subjects, cluster=facts)
    verdict = report.verdict(max_drop=0.01)
    print(f"{report}\n\n{verdict}: {verdict.reason}")
