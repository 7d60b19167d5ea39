"""DSpark's greedy Markov step."""

from torch import Tensor

import ops
from ops.integrations.sglang._site import Arguments, Site


def greedy_step(*, base_logits: Tensor, prev_embeds: Tensor, w2_weight: Tensor) -> Tensor:
    return ops.markov_greedy_step(base_logits, None, prev_embeds, w2_weight).tokens


def _chosen_logits(tokens: Tensor, given: Arguments) -> Tensor:
    """Rounding may decide a near tie either way, so what must agree is the logit of the token."""
    base = given["base_logits"].gather(1, tokens[:, None])[:, 0].float()
    return base + (given["w2_weight"][tokens].float() * given["prev_embeds"].float()).sum(-1)


_MODULE = "kernels.ops.speculative.dspark.dspark_draft_model"
SITES = tuple(
    Site("markov", f"{_MODULE}.{name}", greedy_step, ["markov_greedy_step"], compared=_chosen_logits)
    for name in ("markov_greedy_step_triton", "markov_greedy_step")
)
