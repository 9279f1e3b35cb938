"""Tokens a second of greedy `generate()`, with `model.forward` eager, under Inductor and under firesteel.

python tools/generation.py [MODEL] [--tokens 48]
"""

import copy
import statistics
import time

import click
import torch
import transformers

PROMPT = "The quickest way to light a fire in the rain is"
TURNS = 7


@click.command()
@click.argument("name", default="distilbert/distilgpt2")
@click.option("--tokens", default=48, help="How many to generate in each turn.")
@click.option("--engines", default="eager,inductor,firesteel", help="Eager, and backends of torch.compile.")
def main(name: str, tokens: int, engines: str) -> None:
    original = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    models = {engine: copy.deepcopy(original) for engine in engines.split(",")}
    for engine, model in models.items():
        if engine != "eager":
            model.forward = torch.compile(model.forward, backend=engine)

    def generate(model: transformers.PreTrainedModel) -> torch.Tensor:
        return model.generate(**prompt, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)

    expected = generate(original)
    same = {engine: torch.equal(generate(model), expected) for engine, model in models.items()}
    rates: dict[str, list[float]] = {engine: [] for engine in models}
    for _ in range(TURNS):
        for engine, model in models.items():
            start = time.perf_counter()
            generate(model)
            rates[engine].append(tokens / (time.perf_counter() - start))
    for engine, samples in rates.items():
        verdict = "eager's tokens" if same[engine] else "OTHER TOKENS"
        click.echo(f"{engine:10} {statistics.median(samples):6.1f} tokens/s  {verdict}")


if __name__ == "__main__":
    main()
