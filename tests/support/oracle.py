"""Log-probabilities the slow, obvious way: one uncached pass over each whole context."""

import torch


def contexts_of(rollout, start=None):
    """For each row and step, the tokens that the model has before it."""
    rows = []
    for row in range(rollout.shape[0]):
        context, contexts = [] if start is None else start[row], []
        edits = zip(*(rollout[key][row].tolist() for key in ("keep", "count", "tokens")), strict=True)
        for (keep,), (count,), tokens in edits:
            context = context[:keep] + tokens[:count]
            contexts.append(context)
        rows.append(contexts)
    return rows


@torch.no_grad()
def plain_log_probs(lm, env, rollout, temperature, legal_only, contexts=None):
    expected = torch.zeros(rollout.shape)
    for row, row_contexts in enumerate(contexts or contexts_of(rollout)):
        for step, context in enumerate(row_contexts):
            logits = lm(torch.tensor([context]), use_cache=False).logits[0, -1] / temperature
            if legal_only and ("answering" not in rollout or rollout["answering"][row, step]):
                allowed = torch.zeros(len(logits), dtype=torch.bool)
                allowed[env.move_tokens[rollout["mask"][row, step]]] = True
                logits = logits.masked_fill(~allowed, -torch.inf)
            expected[row, step] = logits.log_softmax(0)[rollout["action"][row, step]]
    return expected
