"""The losses of both modes.

Each is a mean over tokens, weighted by their count, so a batch gives the same gradient however
it is cut into chunks.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import surefoot
from surefoot.recipes.molecule.data import Tokens
from surefoot.recipes.molecule.model import EncoderDecoder, mean_pool
from surefoot.recipes.molecule.tokens import END, PAD, UNKNOWN


def encoder_loss(model: EncoderDecoder, batch: Tokens) -> surefoot.Loss:
    """Cross-entropy on the chosen tokens."""
    total, stats = _masked_tokens(model, model.encoder(batch.masked), batch)
    chosen = batch.chosen.sum()
    return surefoot.Loss(total / chosen.clamp(min=1), weight=chosen, stats=stats)


def decoder_loss(model: EncoderDecoder, batch: Tokens) -> surefoot.Loss:
    """Cross-entropy on all tokens. SMI-TED adds the latent's distance from the pooled embedding."""
    with torch.no_grad():
        embeddings = model.encoder(batch.ids)
    latent = model.decoder.latent(embeddings, batch.ids)
    _, cross_entropy, stats = _reconstruct(model, latent, batch.ids)
    lengths = (batch.ids != PAD).sum(dim=1)
    if model.linear:
        return surefoot.Loss(cross_entropy, weight=lengths.sum(), stats=stats)
    distances = (latent - mean_pool(embeddings, batch.ids)).square().mean(dim=1)
    mse = (distances * lengths).sum() / lengths.sum()
    return surefoot.Loss(cross_entropy + mse, weight=lengths.sum(), stats={**stats, "mse": mse})


def direct_loss(model: EncoderDecoder, batch: Tokens, *, mask_share: float) -> surefoot.Loss:
    """Rebuilds the molecule from the mean of its masked tokens' embeddings, training both parts."""
    embeddings = model.encoder(batch.masked)
    masked_total, masked_stats = _masked_tokens(model, embeddings, batch)
    latent = model.decoder.latent(embeddings, batch.ids)
    expanded, cross_entropy, stats = _reconstruct(model, latent, batch.ids)
    real = batch.ids != PAD
    # Detached, or the encoder could reach zero error by giving every token one embedding.
    mse = F.mse_loss(expanded, embeddings[real].detach())
    # Over the expected number of chosen tokens, so that one weight is right for all three terms.
    masked = masked_total / (mask_share * real.sum())
    stats = {**masked_stats, **stats, "mse": mse}
    return surefoot.Loss(masked + cross_entropy + mse, weight=real.sum(), stats=stats)


def validation_loss(model: EncoderDecoder, batch: Tokens, *, mask_share: float) -> surefoot.Loss:
    """For both modes: masked tokens, and reconstruction from the whole, unmasked molecule."""
    masked_total, masked_stats = _masked_tokens(model, model.encoder(batch.masked), batch)
    latent = model.decoder.latent(model.encoder(batch.ids), batch.ids)
    _, cross_entropy, stats = _reconstruct(model, latent, batch.ids)
    tokens = (batch.ids != PAD).sum()
    loss = masked_total / (mask_share * tokens) + cross_entropy
    return surefoot.Loss(loss, weight=tokens, stats={**masked_stats, **stats})


def _masked_tokens(model: EncoderDecoder, embeddings: Tensor, batch: Tokens) -> tuple[Tensor, dict]:
    """The summed cross-entropy of the chosen tokens, of which a small chunk may have none."""
    logits, targets = model.encoder.head(embeddings[batch.chosen]), batch.ids[batch.chosen]
    total = F.cross_entropy(logits, targets, reduction="sum")
    count = len(targets)
    return total, {
        "masked_loss": (total.detach() / max(count, 1), count),
        "masked_accuracy": ((logits.argmax(dim=-1) == targets).sum() / max(count, 1), count),
    }


def _reconstruct(model: EncoderDecoder, latent: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, dict]:
    """The decoder's embeddings of the real tokens, and their mean cross-entropy.

    Positions after the end token are never read, so they are not trained to be padding.
    """
    real = ids != PAD
    expanded = model.decoder.expand(latent)[:, : ids.shape[1]][real]
    logits = model.decoder.head(expanded)
    cross_entropy = F.cross_entropy(logits, ids[real])
    right = (logits.argmax(dim=-1) == ids[real]) & (ids[real] != UNKNOWN)
    whole = (ids == END).any(dim=1)
    exact = (~real).masked_scatter(real, right).all(dim=1) & whole
    stats = {
        "reconstruction_loss": (cross_entropy.detach(), len(right)),
        "reconstruction_accuracy": (right.float().mean(), len(right)),
        "exact_reconstruction": (exact.float().mean(), len(ids)),
    }
    return expanded, cross_entropy, stats
