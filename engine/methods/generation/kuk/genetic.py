"""The `kuk` method seeks uncommon patterns of uncertainty with a genetic algorithm.

Zhang et al. (2020), "Towards Characterizing Adversarial Defects of Deep Learning Software from the
Lens of Uncertainty", arXiv:2004.11573.
"""

import torch
from torch import Tensor

from fissure.engine.core.draws import ImageDraws
from fissure.engine.core.oom import batch_rows
from fissure.engine.core.progress import Steps, holding_at
from fissure.engine.methods.attacks.timing import StepCounter
from fissure.engine.methods.generation.kuk.confirm import Confirmation
from fissure.engine.methods.generation.kuk.genetic_params import GeneticParams
from fissure.engine.methods.generation.kuk.genomes import Genome, GridGenome, PixelGenome, uniform
from fissure.engine.methods.generation.kuk.live_charts import SearchState
from fissure.engine.methods.generation.kuk.margins import smooth_vro
from fissure.engine.methods.generation.kuk.runner import KukSearch, OnRound, register_search
from fissure.engine.methods.generation.kuk.targets import answers

_TOURNAMENT = 5
# On a grid, a check is worth its cost if VRO is so far past its threshold, over two generations.
_PROMISING, _WORST_LEAD = 0.02, -0.1
_WATCHED_SHARE = 0.04  # of a population, whose VRO is always measured, for the live map


def evolve(confirmation: Confirmation, params: GeneticParams, watch: OnRound) -> Steps[None]:
    assert params.generations
    evolution, effort = _Evolution(confirmation, params, watch), StepCounter()
    for generation in range(1, params.generations + 1):
        yield from evolution.assess(generation)
        if not (going_on := len(evolution.places)):
            return
        if generation < params.generations:
            evolution.breed(generation)
            yield effort.after(going_on, going_on * (params.generations - generation))
    evolution.exchange()


class _Evolution:
    """The populations of the open targets, shaped (rows, individuals, …).

    The host waits for the device once in a generation, in `exchange`. So it learns a generation
    late that a target is worth a check, or has passed one.
    """

    def __init__(self, confirmation: Confirmation, params: GeneticParams, watch: OnRound) -> None:
        assert params.population and params.passes
        self._confirmation, self._params, self._watch = confirmation, params, watch
        self._size, self._passes = params.population, params.passes
        self._sampler, self._streams = confirmation.sampler, confirmation.streams
        threat_model, targets = params.threat_model, confirmation.targets
        self._genome: Genome = (
            GridGenome(threat_model, params.grid) if params.grid else PixelGenome(threat_model)
        )
        self.places = list(range(len(targets)))  # the open rows, as the host knows them
        self._rows = torch.arange(len(targets), device=targets.clean.device)
        first = [
            self._genome.first(targets.clean[row], self._size, self._streams[row]("first"))
            for row in self.places
        ]
        self._genes = self._genome.repaired(targets, torch.stack(first))
        self._state: SearchState | None = None  # of the generation before
        self._claimed = torch.zeros_like(confirmation.found)
        self._lead = self._genes.new_full((len(targets),), _WORST_LEAD)

    def assess(self, generation: int) -> Steps[None]:
        """Scores a generation, and checks the best of each target that has been found."""
        targets = self._confirmation.targets[self._rows]
        images = self._genome.images(targets, self._genes)
        prefix, logits = yield from self._begin(images)
        predictions, pcs = answers(logits)
        base, weight = targets.fitness(predictions, pcs)
        eligible, tournaments = targets.eligible(predictions, pcs), self._draw(generation)
        measured = eligible.clone()
        if not self._params.grid:
            measured |= contenders(tournaments, base) & (weight != 0)
        measured[:, : max(round(_WATCHED_SHARE * self._size), 1)] = True
        settled, claimed, wanted = self.exchange(measured)
        # The others lose whatever their VRO is, so they are given the worst.
        dissent = torch.where(weight < 0, self._passes, 0).expand_as(base).clone()
        vro = dissent / self._passes
        going_on = [row for row, done in enumerate(settled) if not done]
        for row in going_on:
            if len(chosen := wanted[row].nonzero()[:, 0].to(images.device)):
                draws = self._draws_of(row)
                measuring = self._measure(prefix[row, chosen], predictions[row, chosen], draws)
                dissent[row, chosen], vro[row, chosen] = yield from measuring
        found = ((targets.vro_margin(dissent, self._passes) > 0) & eligible).any(1)
        margin = targets.vro_margin(vro, 1).masked_fill(~eligible, -1)
        for row in (row for row in going_on if claimed[row]):
            best = margin[row].argmax(0, keepdim=True)
            candidate = (part[row, best] for part in (images, prefix, predictions, eligible))
            yield from self._check(row, *candidate)
        fitness = base + weight * vro
        self._confirmation.fall_back(self._rows, _fittest(images, fitness)[:, 0])
        self._confirmation.found[self._rows] |= found
        # Shared masks are lucky for all at once, so one generation is too little to go by.
        lead = margin.amax(1)
        self._claimed = (lead + self._lead) / 2 > _PROMISING if self._params.grid else found
        self._lead, self._tournaments = lead.clamp_min(_WORST_LEAD), tournaments
        self._keep(going_on, pcs, vro.masked_fill(~measured, torch.nan), fitness)

    def _keep(self, rows: list[int], *pcs_vro_and_fitness: Tensor) -> None:
        kept = self._rows.new_tensor(rows)
        self.places = [self.places[row] for row in rows]
        self._rows, self._genes = self._rows[kept], self._genes[kept]
        self._claimed, self._lead = self._claimed[kept], self._lead[kept]
        self._tournaments = self._tournaments[kept]
        self._state = SearchState(self._rows, *(part[kept] for part in pcs_vro_and_fitness))

    def exchange(self, *more: Tensor) -> tuple[list[bool], list[bool], Tensor]:
        """Shows the generation before, and gives the rows settled, those found then, and `more`."""
        flags = torch.stack([self._confirmation.settled[self._rows], self._claimed], 1)
        state = self._state
        shown = [state.pcs, state.vro, state.fitness] if state else []
        news = torch.cat([part.float() for part in (*shown, flags, *more)], 1).cpu()
        start = len(shown) * self._size
        if state:
            rows = torch.tensor(self.places, device="cpu")
            self._watch(SearchState(rows, *news[:, :start].chunk(3, 1)))
        settled, claimed = news[:, start : start + 2].bool().T.tolist()
        return settled, claimed, news[:, start + 2 :].bool()

    def breed(self, generation: int) -> None:
        assert self._state
        fitness, genes = self._state.fitness, self._genes
        parents = winners(self._tournaments, fitness)
        children = []
        for row, place in enumerate(self.places):
            random = self._streams[place]("breed", generation)
            brood = crossed(genes[row], parents[row], self._params.crossover_rate, random)
            children.append(self._genome.mutated(brood, self._params.mutation_rate or 0, random))
        targets = self._confirmation.targets[self._rows]
        self._genes = self._genome.repaired(targets, torch.stack(children))
        self._genes[:, :1] = _fittest(genes, fitness)

    def _begin(self, images: Tensor) -> Steps[list[Tensor]]:
        """What the dropout passes of each individual share, and its logits."""
        parts = []
        for batch in images.flatten(0, 1).split(self._sampler.model.batch_size):
            parts.append(self._sampler.begin(batch))
            yield None
        return [torch.cat(one).unflatten(0, images.shape[:2]) for one in zip(*parts, strict=True)]

    def _draw(self, generation: int) -> Tensor:
        """The entrants of each tournament, of which there are two for each child."""
        shape, device = (2 * self._size, _TOURNAMENT), self._rows.device
        randoms = (self._streams[place]("tournaments", generation) for place in self.places)
        return torch.stack(
            [torch.randint(self._size, shape, generator=one, device=device) for one in randoms]
        )

    def _draws_of(self, row: int) -> ImageDraws:
        return self._confirmation.draws[self._rows[row : row + 1]]

    def _measure(
        self, prefix: Tensor, predictions: Tensor, draws: ImageDraws
    ) -> Steps[tuple[Tensor, Tensor]]:
        """The passes that dissent, and the VRO to select by.

        On a grid all get the same masks and a smooth VRO, so that few passes can rank them.
        """
        grid, parts = self._params.grid, []
        masks = draws.copies(1 if grid else len(prefix))
        for rows in batch_rows(len(prefix), self._sampler.model.batch_size):
            own = masks.apart()[torch.zeros_like(predictions[rows])] if grid else masks[rows]
            parts.append((yield from self._sampled(prefix[rows], self._passes, own)))
        sampled = torch.cat(parts, 1)
        dissent = (sampled.argmax(2) != predictions).sum(0)
        return dissent, smooth_vro(sampled, predictions) if grid else dissent / self._passes

    def _sampled(self, prefix: Tensor, passes: int, draws: ImageDraws) -> Steps[Tensor]:
        parts: list[Tensor] = []
        yield from holding_at(None, self._sampler.sample(prefix, passes, draws, parts.append))
        return torch.cat(parts)

    def _check(
        self,
        row: int,
        image: Tensor,
        prefix: Tensor,
        prediction: Tensor,
        eligible: Tensor,
    ) -> Steps[None]:
        passes = self._params.confirming_passes
        sampled = yield from self._sampled(prefix, passes, self._draws_of(row))
        dissent = (sampled.argmax(2) != prediction).sum(0)
        self._confirmation.rule(self._rows[row : row + 1], image, dissent, passes, eligible)


def contenders(tournaments: Tensor, base: Tensor) -> Tensor:
    """Who shares the best `base` of some tournament. Only there does VRO pick the winner."""
    entrants = _members(base, tournaments)
    leading = entrants == entrants.amax(2, keepdim=True)
    tied = (leading & (leading.sum(2, keepdim=True) > 1)).flatten(1)
    return torch.zeros_like(base).scatter_add_(1, tournaments.flatten(1), tied.float()) > 0


def winners(tournaments: Tensor, fitness: Tensor) -> Tensor:
    return tournaments.gather(2, _members(fitness, tournaments).argmax(2, keepdim=True))[..., 0]


def crossed(genes: Tensor, parents: Tensor, rate: float, random: torch.Generator) -> Tensor:
    """One child for each two `parents`, in one population. A pixel is inherited whole."""
    first, second = (genes[side] for side in parents.chunk(2))
    return first.lerp_(second, uniform(first[:, :1], random).lt_(rate))


def _fittest(values: Tensor, fitness: Tensor) -> Tensor:
    return _members(values, fitness.argmax(1, keepdim=True))


def _members(values: Tensor, chosen: Tensor) -> Tensor:
    """For each row, the values of its `chosen` individuals."""
    rows = torch.arange(len(chosen), device=chosen.device)
    return values[rows.view(-1, *[1] * (chosen.ndim - 1)), chosen]


register_search(
    KukSearch(
        title="KuK",
        run=evolve,
        batch_share=lambda params: max(params.population // 6, 1),
        usual_passes=lambda params: params.population * params.generations * params.passes // 3,
        usual_runs=lambda params: params.population * params.generations * 2 // 3,
        round_name="Generation",
    ),
    name="kuk",
    about="Breeds images whose confidence and stability disagree in ways that ordinary images "
    "and attacks rarely show. This is the paper's genetic search: it needs no gradients, "
    "and is slow.",
    params=GeneticParams,
    needs=("layers",),
    usual_limit=10,
    rank=11,
)
