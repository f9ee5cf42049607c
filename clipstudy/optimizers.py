"""The Muon optimiser, which torch has only for weights with two dimensions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from clipstudy.files import Json

MOMENTUM = 0.8


def orthogonalised(matrix: Tensor) -> Tensor:
    """Bring each singular value of a [few, many] matrix near 1, with three Newton-Schulz steps."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix


def summed_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Give the distinct rows of a sparse gradient, and the sum of each row's entries, [rows, width].

    torch's coalesce() is slower, and it adds in another order than a dense gradient does, which changes the last bits.
    """
    rows, places = gradient._indices()[0].unique(return_inverse=True)
    sums = torch.zeros(len(rows), gradient.shape[1]).index_add_(0, places, gradient._values())
    return rows, sums


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al. 2024) for a group of weights with `muon=True`, and AdamW for the other groups.

    Muon's step is meant for weights whose filters have a mean square length of 1. Weights that start at random are
    rescaled to that size before each step. With `pretrained`, the step is rescaled and the weights keep their size.
    """

    def __init__(self, *inputs: Any, pretrained: bool = False, **options: Any) -> None:
        super().__init__(*inputs, **options)
        self.pretrained = pretrained
        self.used_rows: dict[Tensor, Tensor] = {}  # of an embedding table: true where a row has ever had a gradient
        # Our steps do not look for an overflow in fp16, so the loss scaler must skip such a step itself.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is None:
                    continue
                if group.get("muon"):
                    self.muon_step(weights, weights.grad, group["lr"])
                    weights.grad = None  # so that AdamW skips it
                elif weights.grad.is_sparse:
                    self.adamw_step_on_used_rows(weights, weights.grad, group)
                    weights.grad = None
                else:
                    self.used_rows.pop(weights, None)
        super().step()

    def muon_step(self, weights: Tensor, gradient: Tensor, lr: float) -> None:
        state = self.state[weights]
        if not state:
            state["momentum"] = torch.zeros_like(weights)
            state["step"] = torch.zeros(())  # AdamW expects one when it loads a checkpoint
        momentum = state["momentum"].mul_(MOMENTUM).add_(gradient)
        nesterov = gradient.add(momentum, alpha=MOMENTUM)
        direction = orthogonalised(nesterov.flatten(1)).view(weights.shape)
        if self.pretrained:
            direction *= weights.norm() / len(weights) ** 0.5
        else:
            weights.mul_(len(weights) ** 0.5 / weights.norm())  # BatchNorm follows, so the output does not change
        weights.sub_(direction, alpha=lr)

    def adamw_step_on_used_rows(self, table: Tensor, gradient: Tensor, group: Json) -> None:
        """Take exactly AdamW's step on an embedding table, from a sparse gradient.

        A small dataset uses a few hundred of CLIP's 49,408 tokens. A row that has never had a gradient has moments of
        zero, so weight decay is all that AdamW would do to it.
        """
        state = self.state[table]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(table), exp_avg_sq=torch.zeros_like(table))
        if table not in self.used_rows:
            self.used_rows[table] = state["exp_avg"].any(1) | state["exp_avg_sq"].any(1)
        tokens, values = summed_rows(gradient)
        rows = self.used_rows[table].index_fill_(0, tokens, True).nonzero()[:, 0]

        wholes = [table, state["exp_avg"], state["exp_avg_sq"]]
        parts = [whole.index_select(0, rows) for whole in wholes]  # each [used rows, width]
        weights, mean, mean_square = parts
        dense = torch.zeros_like(weights).index_copy_(0, torch.searchsorted(rows, tokens), values)
        beta1, beta2 = group["betas"]
        options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused")}
        adamw([weights], [dense], [mean], [mean_square], [], [state["step"]], beta1=beta1, beta2=beta2, **options)

        table.mul_(1 - group["lr"] * group["weight_decay"])
        for whole, part in zip(wholes, parts, strict=True):
            whole.index_copy_(0, rows, part)


def gradient_norm(module: nn.Module) -> Tensor:
    """Compute the length of all of a module's gradients together. Some of them may be sparse."""
    gradients = [weights.grad for weights in module.parameters() if weights.grad is not None]
    gradients = [summed_rows(gradient)[1] if gradient.is_sparse else gradient for gradient in gradients]
    return nn.utils.get_total_norm(gradients)


def use_sparse_gradients(step_loss: Any, optimizer: torch.optim.Optimizer) -> None:
    """Let the token embeddings have sparse gradients, if the optimiser takes them and that is faster.

    Call this only if a step is one micro-batch. With several, the gradients would be added up in another order.
    """
    embedding = getattr(step_loss.model, "token_embedding", None)
    is_plain_cpu = step_loss.device.type == "cpu" and step_loss.args.precision != "fp16"
    # Extra heads, such as BLIP's, may use the whole table.
    if embedding is not None and type(optimizer) is Muon and is_plain_cpu and step_loss.heads is None:
        embedding.sparse = True
