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
                logits = with_endings(logits, allowed, env.format.reader.lexicon)
            expected[row, step] = logits.log_softmax(0)[rollout["action"][row, step]]
    return expected


def with_endings(logits, allowed, lexicon):
    """The mask's logits. Where a move can end or go on, its ending gets the mass of every token that would end it."""
    pieces, closer = lexicon.vocabulary.pieces, lexicon.closer
    masked = logits.masked_fill(~allowed, -torch.inf)
    stops = [token in lexicon.vocabulary.stops for token in range(len(logits))]
    offered = torch.tensor([bool(p) and closer.startswith(p) for p in pieces[: len(logits)]] if closer else stops)
    if lexicon.prefix_free or not ((offered & allowed).any() and (~offered & allowed).any()):
        return masked
    starts = tuple(filter(None, (*lexicon.marks, closer)))
    others = torch.tensor([p.startswith(starts) or p[:1].isspace() for p in pieces[: len(logits)]])
    total = logits[(offered & allowed) | (others & ~offered)].logsumexp(0)
    return torch.where(offered & allowed, masked + total - logits[offered & allowed].logsumexp(0), masked)
