"""A worked example of forking: test Dolfin's central claim, that it is better without an autoencoder (Table 6).

    python tools/latent.py --dataset publaynet

We train a small MLP to turn each token into a latent vector and back, and let dolfin.py diffuse those instead.
Everything between `encode` and `decode` treats a token as 16 anonymous numbers, so those two are all we replace.
"""

import sys
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import data
import dolfin
import metrics

# These read meaning into single entries of a token, and a latent vector's entries have none.
NO_MEANING = {"hints": False, "focus": False, "conditions": 0.0, "box_scale": 1.0}


def autoencoder(tokens: Tensor, steps: int) -> tuple[nn.Module, nn.Module]:
    """(E, 16) tokens -> a trained encoder and decoder. The tanh keeps latents in [-1, 1], where the sampler clips."""
    encoder = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 16), nn.Tanh())
    decoder = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 16))
    both = nn.Sequential(encoder, decoder).to(tokens.device)
    optimiser = torch.optim.Adam(both.parameters())
    for step in range(steps):
        x = tokens[torch.randint(len(tokens), (512,))]
        loss = (decoder(encoder(x) + 0.003 * torch.randn_like(x)) - x).abs().mean()  # the noise spreads the latents out
        optimiser.param_groups[0]["lr"] = 5e-3 * (1 - step / steps)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    both.requires_grad_(False)
    print(f"The autoencoder misses a coordinate by {(both(x) - x)[:, :4].abs().mean() / 2:.4f} of the page")
    return encoder, decoder


def main() -> None:
    args = data.arguments(__doc__, dolfin.Config, [])
    if args.command == "sample":
        raise data.Error("this example does not save its autoencoder, so it samples only at the end of its run")
    run = data.Run("latent", dolfin.Config, dolfin.PAPER, args, "synthetic", NO_MEANING)
    dataset = data.load(run.source, run.cfg.slots)
    encode, decode = dolfin.encode, dolfin.decode
    tokens = encode(data.to_rows(dataset.train, dataset.schema), dolfin.Dolfin(run.cfg, dataset.schema))
    encoder, decoder = autoencoder(tokens.flatten(0, 1).to(run.device), 2 * (run.cfg.steps or 2000))
    dolfin.encode = lambda rows, model: encoder(encode(rows, model))
    dolfin.decode = lambda tokens, model, filled=None: decode(decoder(tokens), model, filled)
    model = dolfin.train(run, dataset)
    metrics.evaluate(partial(dolfin.generate, model, seed=run.cfg.seed), dataset, run.out, conditions=False)


if __name__ == "__main__":
    data.run_command(main)
