"""Works out what one step logs, for the team and for each role."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from jaxagents.credit.rules import Credit, episodes_with, loss_positions
from jaxagents.credit.table import flat_groups
from jaxagents.distributed.exchange import AllGather
from jaxagents.learning.prepared import UpdateStats
from jaxagents.runs.logs.scores import part_names, part_values, side_outcomes
from jaxagents.types.tree import Call, Tree

_TELLING_PROMPTS = 4


def rollout_metrics(trees: Sequence[Tree], credits: Mapping[Call, Credit]) -> dict[str, float]:
    """Returns the metrics of a step's trees: rewards, counts, and each role's own."""
    episodes = [episode for tree in trees for episode in tree.episodes]
    scored = [episode for tree in trees for episode in tree.scored]
    calls = [call for tree in trees for call in tree.calls]
    return {
        "reward": fmean(episode.reward.outcome for episode in scored),
        **{f"reward/{name}": fmean(part_values(scored, name)) for name in part_names(scored)},
        **{
            f"roles/{role}/outcome": fmean(values) for role, values in side_outcomes(scored).items()
        },
        "episodes": len(episodes),
        "failed": sum(episode.status == "failed" for episode in episodes),
        "overflowed": sum(episode.error.startswith("PromptOverflow") for episode in episodes),
        "excluded": len(episodes) - len(scored),
        "calls": len(calls),
        "trimmed": sum(call.trimmed for call in calls),
        **_role_metrics(trees, credits),
        **_commonest(trees),
    }


def _commonest(trees: Sequence[Tree]) -> dict[str, float]:
    """Returns, for each trained role, the share of its calls that gave its commonest reply."""
    replies: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for tree in trees:
        for call in tree.calls:
            if call.trained and call.prompt:  # Other hosts' calls come without their ids.
                replies[call.role].append((hash(call.prompt), hash(call.reply.ids)))
    return {
        f"roles/{role}/commonest": max(Counter(reply for _, reply in pairs).values()) / len(pairs)
        for role, pairs in sorted(replies.items())
        if len({prompt for prompt, _ in pairs}) >= _TELLING_PROMPTS
    }


def _role_metrics(trees: Sequence[Tree], credits: Mapping[Call, Credit]) -> dict[str, float]:
    samples: dict[str, list[float]] = defaultdict(list)
    flat, groups = flat_groups(credits), set()
    for tree in trees:
        for call, episodes in episodes_with(tree).items():
            role, credit = f"roles/{call.role}", credits.get(call)
            samples[f"{role}/entropy"] += [call.entropies[index] for index in loss_positions(call)]
            samples[f"{role}/reply_tokens"].append(len(call.reply.ids))
            samples[f"{role}/cut"].append(call.reply.cut)
            for episode in episodes:
                local = episode.reward.local_to(call)
                to_blame = episode.status == "failed" and call is episode.calls[-1]
                penalised = any(value < 0 for value in local.values())
                samples[f"{role}/valid"].append(not (to_blame or penalised))
                for name, value in local.items():
                    samples[f"{role}/reward/{name}"].append(value)
            if credit and credit.reward is not None:
                samples[f"{role}/reward"].append(credit.reward)
            if credit and credit.group is not None and (role, credit.group) not in groups:
                groups.add((role, credit.group))
                samples[f"{role}/flat_groups"].append(credit.group in flat)
    return {name: fmean(values) for name, values in sorted(samples.items()) if values}


def update_metrics(
    stats: UpdateStats,
    trained: Collection[str],
    has_reference: bool,
    cap: float | None,
    all_gather: AllGather,
) -> dict[str, Any]:
    """Returns the metrics of an update, over all hosts that learn.

    The keys do not depend on whether there was anything to train. `trained` are the roles, and
    `cap` is the importance cap of a run with a lag.
    """
    roles, log_probs = np.array(stats.roles, str), np.array(stats.log_probs)
    ahead = log_probs - np.array(stats.sampled_log_probs)
    to_reference = np.clip(np.array(stats.reference_log_probs) - log_probs, -20, 20)
    counts = {"tokens/trained": stats.tokens, "attention_pairs": stats.pairs}
    counts["tokens/padding"] = stats.padded_tokens - stats.tokens
    means = {"log_prob_gap/mean": np.abs(ahead)}
    if cap is not None:
        ratio = np.exp(np.clip(ahead, -20, 20))
        means |= {"lag/ratio": ratio, "lag/clipped": (ratio > cap) & bool(cap)}
    for role in sorted(trained):
        counts[f"roles/{role}/trained_tokens"] = int((roles == role).sum())
        means[f"roles/{role}/ratio"] = np.array(stats.ratios)[roles == role]
        means[f"roles/{role}/clipped"] = np.array(stats.clipped)[roles == role]
        if has_reference:
            gaps = to_reference[(roles == role) & np.isfinite(to_reference)]
            means[f"roles/{role}/kl"] = np.expm1(gaps) - gaps
    sums = {name: (float(values.sum()), len(values)) for name, values in means.items()}
    of_hosts = all_gather([counts, sums, np.abs(ahead).max(initial=0)])
    all_counts, all_sums, largest = zip(*of_hosts, strict=True)

    def mean(name: str) -> float | None:
        total, count = np.sum([of_host[name] for of_host in all_sums], axis=0).tolist()
        return total / count if count and np.isfinite(total) else None

    return {
        "loss": stats.loss,
        "grad_norm": stats.grad_norm,
        "updates": stats.updates,
        "empty_batch": int(not (stats.updates or stats.non_finite)),
        "non_finite_updates": stats.non_finite,
        **{name: sum(of_host[name] for of_host in all_counts) for name in counts},
        **{name: mean(name) for name in means},
        "log_prob_gap/max": None if mean("log_prob_gap/mean") is None else float(max(largest)),
        **_expert_metrics(all_gather(stats.expert_load)),
    }


def _expert_metrics(of_hosts: Sequence[list[list[int]]]) -> dict[str, float]:
    layers = (np.sum(loads, axis=0) for loads in zip(*of_hosts, strict=True))
    if not (used := [load for load in layers if load.any()]):
        return {}
    return {
        "experts/busiest": fmean(load.max() / load.mean() for load in used),
        "experts/idle": fmean((load == 0).mean() for load in used),
    }
