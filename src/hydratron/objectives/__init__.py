"""What training minimises. The built-in objective and the user's own are written in the same way."""

from hydratron.objectives.base import Objective, TokenObjective

__all__ = ["Objective", "TokenObjective"]
