"""Estimate a run's time from its arithmetic and the hardware's figures, never from timing.

docs/performance.md says how far off it is.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from burnish.config.data import Split
from burnish.models.memory import MemoryEstimate
from burnish.models.traffic import Passes, Traffic
from burnish.runs.plan.memory import SLOTS, MemoryPlanner
from burnish.runs.plan.steps import Tokens
from burnish.runs.plan.traffic import policy_scorings, step_passes, step_traffic
from burnish.trainer.sizes import CHECKPOINTING, TILING, MemoryPlan

_LORA_PASSES = 2 * 7 / 6  # It needs no gradients of the base, and adds a sixth to each product.
_UPDATE_BYTES = 40  # Zeroing, clipping and AdamW read or write this many for each weight.
_DISK_BYTES = 1e9  # It writes or reads this many in a second.
_ALL_REDUCE_SECONDS = 1e-5  # However small it is. Tensor parallelism has two in each layer.
_SERVER_ROW_SECONDS = 2e-5  # A server schedules, draws and returns each token in one process.


@dataclass(frozen=True)
class Duration:
    """The seconds that one choice of layout and sizes takes."""

    planner: MemoryPlanner
    memory: MemoryPlan

    @cached_property
    def parts(self) -> dict[str, float]:
        """A step's. Communication is counted in full, although some of it overlaps."""
        steps = self.planner.steps
        return {
            "sampling": self._sample("train", steps.rows, steps.group),
            "compute": self._compute(),
            "communication": self._communicate(),
            "weight_sync": self._sync(),
            "offloading": self._offload(),
        }

    @cached_property
    def step(self) -> float:
        parts, servers = self.parts, self.planner.servers
        total, training = sum(parts.values()), parts["compute"] + parts["communication"]
        spec = servers.spec if servers and self.planner.on_gpus else None
        if spec and spec.config.samples_ahead and not (spec.sleeps or spec.shares_gpus):
            return total - min(parts["sampling"], training)
        return total

    @property
    def run(self) -> float:
        """All steps, with their held-out evaluations."""
        plan = self.planner.plan
        evaluations = 1 + math.ceil(plan.steps / (plan.eval_every or plan.steps))
        return (
            plan.steps * self.step + evaluations * self._evaluate("eval") + self._evaluate("test")
        )

    @cached_property
    def traffic(self) -> Traffic:
        return step_traffic(self.planner, self.memory.sizes)

    @cached_property
    def _passes(self) -> Passes:
        return step_passes(self.planner, self.memory.sizes)

    def _evaluate(self, split: Split) -> float:
        planner = self.planner
        if not (rows := len(planner.plan.data.get(split, ()))):
            return 0.0
        if planner.steps.group:
            return self._sample(split, rows, planner.recipe.eval.samples)
        return self._seconds(planner.steps.tokens(split, rows, 0).flops(planner.policy.shape), rows)

    def _seconds(self, flops: float, episodes: float) -> float:
        """Ranks that get no episode do not help."""
        parallel = self.planner.parallel
        ranks = min(parallel.processes, math.ceil(episodes) * parallel.sequence)
        return flops / self.planner.machine.rates.flops / ranks

    def _compute(self) -> float:
        planner, steps = self.planner, self.planner.steps
        tokens, episodes = steps.tokens("train", steps.rows, steps.group), self._episodes
        scorings = [(planner.policy, policy_scorings(planner))]
        scorings += [(model, steps.old_scorings) for model in planner.others.values()]
        scorings += [(model, 1) for models in planner.frozen.values() for model in models]
        scoring = sum(times * tokens.flops(model.shape) for model, times in scorings)
        learning = sum(self._learn(model, tokens) for model in planner.trained)
        return learning + self._seconds(scoring, episodes)

    @property
    def _episodes(self) -> float:
        return self.planner.steps.rows * max(1, self.planner.steps.group)

    def _learn(self, model: MemoryEstimate, tokens: Tokens) -> float:
        shape, sizes, steps = model.shape, self.memory.sizes, self.planner.steps
        parallel, rates = self.planner.parallel, self.planner.machine.rates
        flops = (_LORA_PASSES if shape.adapter else 3) * tokens.flops(shape)
        flops += sizes[CHECKPOINTING] * tokens._replace(targets=0).flops(shape)
        # A tile's last product is not computed again, since no gradient needs its result.
        flops += sizes[TILING] * 2 * tokens.inputs * 2 * shape.inner * shape.width * shape.layers
        computing = self._seconds(steps.epochs * flops, self._episodes / steps.updates)
        launching = self._passes.micro_batches * shape.layers * rates.layer_training
        updated = sum(group.trained / group.shards.size for group in model.groups)
        updated = shape.trainable / parallel.processes if parallel.zero_stage else updated
        rate = rates.host_memory if parallel.cpu_offload or parallel.adam_offload else rates.memory
        return max(computing, launching) + self._passes.updates * _UPDATE_BYTES * updated / rate

    def _communicate(self) -> float:
        """A collective uses both kinds of link at once, and waits for the slower."""
        rates = self.planner.machine.rates
        return sum(
            max((sent - far) / rates.link, far / rates.network)
            for _, sent, far in self.traffic.transfers
        )

    def _sync(self) -> float:
        if not (servers := self.planner.servers):
            return 0.0
        rates, size = self.planner.machine.rates, self.planner.policy.saved_model
        if servers.spec.sync == "disk":
            return 2 * size / _DISK_BYTES
        return size / (rates.network if servers.spec.config.url else rates.link)

    def _offload(self) -> float:
        """What is offloaded goes there and back, as do the weights of servers that sleep."""
        planner, servers = self.planner, self.planner.servers
        moved = 2 * self.memory.parts.get("offloaded", 0)
        moved += 2 * servers.weights if servers and servers.spec.sleeps else 0
        if planner.parallel.cpu_offload:
            # Of 16 bytes, a weight's 4 come twice and its gradient goes.
            moved += self._passes.micro_batches * planner.state_on_host * 3 // 4
        elif planner.parallel.adam_offload:
            moved += self._passes.updates * planner.state_on_host // 2
        return moved / planner.machine.rates.host_link

    def _sample(self, split: Split, prompts: float, responses: int) -> float:
        if not responses:
            return 0.0
        planner, servers, slots = self.planner, self.planner.servers, self.memory.sizes[SLOTS]
        prompt, length = planner.steps.mean_rows[split], planner.steps.response
        copies, size = (
            (servers.replicas, servers.size) if servers else (planner.parallel.processes, 1)
        )
        rounds, rest = divmod(math.ceil(prompts * responses / copies), slots)
        decoding = rounds * self._decode(prompt, slots, responses)
        decoding += self._decode(prompt, rest, responses) if rest else 0
        prefill = prompts * prompt.flops(planner.policy.shape) / planner.machine.rates.flops
        return prefill / copies / size + length * decoding

    def _decode(self, prompt: Tokens, rows: int, responses: int) -> float:
        """One token of each row waits for arithmetic, or for reading weights and the cache."""
        planner, servers, rates = self.planner, self.planner.servers, self.planner.machine.rates
        model, shape, half = planner.policy, planner.policy.shape, planner.steps.response / 2
        if servers and self.memory.engine:  # Rows that its cache cannot hold take turns.
            each = servers.cache_bytes(math.ceil(prompt.inputs / responses + 2 * half), 1)
            if (held := max(1, self.memory.engine["cache"] // each)) < rows:
                return rows / held * self._decode(prompt, held, responses)
        size, cached = (
            servers.size if servers else 1,
            int(rows * (prompt.inputs / responses + half)),
        )
        unchosen = (1 - shape.experts_per_token / (shape.expert_count or 1)) ** rows
        weights = model.weights * (1 - unchosen * shape.experts / shape.parameters) / size
        read = weights + (servers or model).cache_bytes(cached, rows)
        flops = Tokens(rows, rows, rows * (prompt.inputs + half)).flops(shape) / size
        seconds = max(flops / rates.flops, read / rates.memory, shape.layers * rates.layer_decoding)
        seconds += rows * _SERVER_ROW_SECONDS * bool(servers)
        sent = 2 * (1 - 1 / size) * rows * shape.width * model.hardware.dtype.itemsize
        return seconds + (size > 1) * 2 * shape.layers * (_ALL_REDUCE_SECONDS + sent / rates.link)
