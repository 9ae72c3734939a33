"""How well a model plays on positions that it was not trained on."""

from collections import Counter

import torch

from llmenv.factory import make
from llmenv.games import noise
from llmenv.games.game import NO_MOVE, Game
from llmenv.games.styles import Style
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.player import ModelPlayer
from llmenv.policies.lm.policy import ModelPolicy
from llmenv.training.positions import held_out_starts
from llmenv.training.settings import Evaluation
from llmenv.training.statistics import entropy
from llmenv.transforms.vocabulary import Tokenizer

_ROWS = 256


class Examiner:
    """Sets every model the same positions, games and random numbers."""

    def __init__(self, settings: Evaluation, game: Game, tokenizer: Tokenizer, style: Style) -> None:
        self.settings, self.game, self.tokenizer, self.style = settings, game, tokenizer, style
        self.starts = held_out_starts(game, settings.plies, settings.positions)
        self.sample_game = ""
        """One of the games that were last played, as people save it."""

    def __call__(self, model: LanguageModel) -> dict[str, float]:
        cool = self._validity(model, temperature=0.5)
        control = {f"cool_{name}": cool[name] for name in ("legal_rate", "variety")}
        return self._validity(model, temperature=1.0) | control | (self._games(model) if self.settings.games else {})

    def _validity(self, model: LanguageModel, temperature: float) -> dict[str, float]:
        """First tries, with the whole vocabulary open."""
        samples, chosen = self.settings.samples, []
        player = ModelPlayer(model, self.tokenizer, self.game, self.style, temperature=temperature, attempts=1)
        for rows in torch.arange(len(self.starts) * samples).split(max(1, _ROWS // samples) * samples):
            for _ in player.steps(self.starts.take(rows // samples), noise.mix(rows, 0)):
                pass
            chosen.append(player.chosen().cpu())
        moves = torch.cat(chosen).view(-1, samples)
        words = player.env.format.reader.lexicon.word_of_move[moves[moves != NO_MOVE]]
        return {
            "legal_rate": len(words) / moves.numel(),
            "variety": sum(len(set(row) - {NO_MOVE}) for row in moves.tolist()) / len(moves),
            "distinct_moves": len(words.unique()),
            "move_entropy": entropy(words),
        }

    def _games(self, model: LanguageModel) -> dict[str, float]:
        """Legal-only games against the random player, half with each colour."""
        count, limits = self.settings.games, {"max_moves": self.settings.moves, "max_context": model.max_context}
        options = {"format": self.style, "color": "alternate", "legal_only": True, "on_illegal": "random", **limits}
        env = make(self.game, self.tokenizer, num_envs=count, device=self.game.device, **options)  # type: ignore[arg-type]
        policy, td = ModelPolicy(model, env), env.reset()
        while not td["done"].all():
            td = env.step_mdp(env.step(policy(td)))
        results = Counter(env.games.result(env.games.side).tolist())
        self.sample_game = env.pgns()[0]
        return {
            "material_lead": float(td["material"].mean()),
            "material_margin": 1.96 * float(td["material"].std(correction=0)) / count**0.5,
            "wins": results[1] / count,
            "losses": results[-1] / count,
        }
